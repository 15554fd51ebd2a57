package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/printable"
)

// printSteps prints what could be listed even if that is not everything.
func printSteps(ctx context.Context, lister attach.Lister, opts *options, console *console) error {
	steps, err := lister.Steps(ctx, opts.job)
	switch {
	case err != nil && len(steps) == 0:
		return err
	case opts.json:
		text, jsonErr := json.Marshal(append([]attach.StepInfo{}, steps...)) // none is [], not null
		return errors.Join(err, jsonErr, console.print(string(text)+"\n"))
	case len(steps) == 0:
		console.notice("no steps are running")
		return nil
	}
	return errors.Join(err, console.print(stepTable(steps, time.Now())))
}

// stepTable ends each row with the name, which may contain spaces.
func stepTable(steps []attach.StepInfo, now time.Time) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STEP\tTASKS\tTIME\tNODES\tNAME")
	for _, s := range steps {
		age := max(now.Sub(s.Start), 0).Truncate(time.Second)
		fmt.Fprintf(table, "%s\t%d\t%v\t%s\t%s\n", s.ID, s.Tasks, age, printable.String(s.Hostlist), printable.String(s.Name))
	}
	_ = table.Flush() // a strings.Builder cannot fail
	return text.String()
}
