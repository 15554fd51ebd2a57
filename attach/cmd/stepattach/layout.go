package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

func printLayout(ctx context.Context, finder finder, opts *options, console *console) error {
	var layout attach.Layout
	step, err := finder.find(ctx, func(ctx context.Context, step jobstep.StepID) (err error) {
		layout, err = finder.backend.Layout(ctx, step)
		return err
	})
	if err != nil {
		return err
	}
	if opts.json {
		return console.print(layoutJSON(step, layout))
	}
	return console.print(layoutText(layout))
}

// layoutText is sattach's format, down to the space after the last id.
func layoutText(layout attach.Layout) string {
	var b strings.Builder
	fmt.Fprintf(&b, "Job step layout:\n\t%d tasks, %d nodes (%s)\n\n", len(layout.Tasks()), len(layout.Nodes), layout.Hostlist)
	for i, node := range layout.Nodes {
		fmt.Fprintf(&b, "\tNode %d (%s), %d task(s): ", i, node.Name, len(node.TaskIDs))
		for _, id := range node.TaskIDs {
			fmt.Fprintf(&b, "%d ", id)
		}
		b.WriteByte('\n')
	}
	return b.String()
}

func layoutJSON(step jobstep.StepID, layout attach.Layout) string {
	// Strings and integers always encode.
	text, _ := json.Marshal(struct {
		Step string `json:"step"`
		attach.Layout
	}{step.String(), layout})
	return string(text) + "\n"
}
