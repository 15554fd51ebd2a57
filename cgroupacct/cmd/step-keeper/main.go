// Command step-keeper is the parent of one step's tasks, and outlives their
// manager. A supervisor starts it when Config.Keeper has its path. It does the
// same as a manager's own program that calls supervisor.KeepIfAsked, in less memory.
package main

import "github.com/jobstep/jobstep/cgroupacct/internal/keeper"

func main() { keeper.Main() }
