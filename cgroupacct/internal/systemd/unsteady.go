package systemd

import (
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
)

// On cgroup v1 systemd uses these controllers only while some unit needs them. When
// the last one goes, it moves every process of the host to the top of the hierarchy,
// whatever Delegate= says. The others it needs always, or never touches.
var onDemandControllers = []struct {
	name   string
	needs  func(properties map[string]any) bool
	remedy string
}{
	{
		"blkio",
		func(p map[string]any) bool { return p["IOAccounting"] == true || p["BlockIOAccounting"] == true },
		"set IOAccounting=yes on systemd-journald.service",
	},
	{
		"devices",
		func(p map[string]any) bool {
			allowed, _ := p["DeviceAllow"].([][]any)
			return len(allowed) > 0
		},
		"give systemd-journald.service the line DeviceAllow=char-* rw",
	},
}

// lastingUnits run for as long as the host does.
var lastingUnits = []string{"systemd-journald.service", "systemd-logind.service", "systemd-udevd.service"}

// unsteadyControllers says, for each v1 controller that no lasting unit needs, why a
// task would not stay in it.
func (h systemdHost) unsteadyControllers() map[string]failure.Mendable {
	unsteady := map[string]failure.Mendable{}
	for _, c := range onDemandControllers {
		if h.mounts.V1(h.sys, c.name) != nil {
			unsteady[c.name] = failure.Mendable{
				Problem: fmt.Sprintf("systemd may pull tasks out of the v1 %s controller, since none of its daemons is known to need that", c.name),
				Remedy:  c.remedy,
			}
		}
	}
	for _, name := range lastingUnits {
		if len(unsteady) == 0 {
			break
		}
		properties, _ := h.units.properties(unit{name: name, manager: systemManager}) // without an answer it stays in doubt
		for _, c := range onDemandControllers {
			if c.needs(properties) {
				delete(unsteady, c.name)
			}
		}
	}
	return unsteady
}
