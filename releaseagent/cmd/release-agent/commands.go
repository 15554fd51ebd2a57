package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/printable"
	"github.com/jobstep/jobstep/releaseagent"
)

var errInUse = errors.New("it is not empty")

func (p process) execute(ctx context.Context, line *commandLine) (err error) {
	line.agent.FS, line.agent.Logger = p.tree, slog.New(slog.NewTextHandler(p.stderr, nil))
	if line.agent.Conf, err = p.loadConf(line.conf); err != nil {
		return err
	}
	agent, err := releaseagent.Open(line.agent)
	if err != nil {
		return err
	}
	switch line.verb {
	case kernelCall:
		return p.release(ctx, agent, agent.Release, line.operands[0])
	case "sync":
		return p.release(ctx, agent, agent.Sync, line.operands[0])
	case "install", "uninstall":
		return p.changeHook(ctx, agent, line)
	}
	dir, err := absolute(line.operands[0])
	if err != nil {
		return err
	}
	if line.verb == "sweep" {
		report, err := agent.Sweep(ctx, dir, line.sweep)
		return errors.Join(err, p.print(report, line))
	}
	if err := agent.Watch(ctx, dir, line.watch); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

func (p process) loadConf(path string) (*jobstep.Conf, error) {
	if path != "" {
		return jobstep.LoadConf(path)
	}
	if _, err := os.Stat(p.defaultConf); errors.Is(err, fs.ErrNotExist) {
		return jobstep.LoadConf()
	}
	return jobstep.LoadConf(p.defaultConf)
}

// absolute leaves ".." in place for the agent to refuse.
func absolute(path string) (string, error) {
	if filepath.IsAbs(path) {
		return path, nil
	}
	dir, err := os.Getwd()
	return dir + "/" + path, err
}

type releaseFunc func(context.Context, string) (releaseagent.Report, error)

func (p process) release(ctx context.Context, agent *releaseagent.Agent, release releaseFunc, cgroup string) error {
	dirs, err := agent.Locate(p.program, cgroup)
	var inUse error
	for _, dir := range dirs {
		report, releaseErr := release(ctx, dir)
		err = errors.Join(err, releaseErr)
		if errors.Is(releaseErr, releaseagent.ErrRefused) {
			break // it is the same in every hierarchy
		}
		for _, kept := range report.Kept {
			if kept.Dir == dir && (kept.Reason == releaseagent.InUse || kept.Reason == releaseagent.HasChildren) {
				inUse = fmt.Errorf("kept %.300q: %w", dir, errInUse)
			}
		}
	}
	if err != nil {
		return err
	}
	return inUse
}

// changeHook keeps the name that the program was called by, link or not.
func (p process) changeHook(ctx context.Context, agent *releaseagent.Agent, line *commandLine) error {
	program, err := exec.LookPath(p.program)
	if err == nil {
		program, err = filepath.Abs(program)
	}
	if err != nil {
		return err
	}
	hook := releaseagent.Hook{Program: program, Controllers: line.operands, Replace: line.replace}
	if line.verb == "uninstall" {
		return agent.Uninstall(ctx, hook)
	}
	if err = agent.Install(ctx, hook); errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%w (use -replace)", err)
	}
	return err
}

func (p process) print(report releaseagent.Report, line *commandLine) error {
	if line.json {
		return json.NewEncoder(p.stdout).Encode(report)
	}
	removed := "removed"
	if line.sweep.DryRun {
		removed = "would remove"
	}
	out := bufio.NewWriter(p.stdout)
	for _, dir := range report.Removed {
		fmt.Fprintln(out, removed, printable.String(dir))
	}
	for _, kept := range report.Kept {
		fmt.Fprintf(out, "kept %s: %s\n", printable.String(kept.Dir), kept.Reason)
	}
	return out.Flush()
}
