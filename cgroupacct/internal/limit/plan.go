package limit

import (
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
)

// standardDevices are those that nearly every program takes for granted.
var standardDevices = []kernel.Device{
	{Major: 1, Minor: 3},                 // null
	{Major: 1, Minor: 5},                 // zero
	{Major: 1, Minor: 7},                 // full
	{Major: 1, Minor: 8},                 // random
	{Major: 1, Minor: 9},                 // urandom
	{Major: 5, Minor: 0},                 // tty
	{Major: 5, Minor: 2},                 // ptmx
	{Major: 136, Minor: kernel.AnyMinor}, // pts
}

// Plan is limits that are ready to be written to a step or a job.
type Plan struct {
	Limits
	Devices kernel.DeviceRules
}

// NewPlan finds the devices, and changes nothing.
func NewPlan(k kernel.Limiter, limits Limits) (Plan, error) {
	allow, err := findDevices(k, limits.AllowDevices)
	if err != nil {
		return Plan{}, fmt.Errorf("AllowDevices: %w", err)
	}
	if len(allow) > 0 {
		allow = append(allow, standardDevices...)
	}
	deny, err := findDevices(k, limits.DenyDevices)
	if err != nil {
		return Plan{}, fmt.Errorf("DenyDevices: %w", err)
	}
	return Plan{limits, kernel.DeviceRules{Allow: allow, Deny: deny}}, nil
}

func findDevices(k kernel.Limiter, paths []string) ([]kernel.Device, error) {
	var found []kernel.Device
	for _, path := range paths {
		device, err := k.FindDevice(path)
		if err != nil {
			return nil, err
		}
		found = append(found, device)
	}
	return found, nil
}
