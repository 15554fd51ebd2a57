package systemd

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// systemManager stands for PID 1 where a user manager has its user's id.
const systemManager = -1

// unit is a cgroup that systemd made.
type unit struct {
	name    string
	path    string // of its cgroup, from the root of the hierarchy
	manager int    // systemManager, or the uid whose user manager runs it
}

// kind returns the unit's type as D-Bus spells it, or "" if it is no unit.
func (u unit) kind() string {
	switch suffix := filepath.Ext(u.name); suffix {
	case ".slice", ".service", ".scope", ".socket", ".mount", ".swap":
		return strings.ToUpper(suffix[1:2]) + suffix[2:]
	}
	return ""
}

func (u unit) isSlice() bool { return u.kind() == "Slice" }

// managedUser returns the user whose manager the unit is, if it is one.
func (u unit) managedUser() (uid int, ok bool) {
	number := strings.TrimSuffix(strings.TrimPrefix(u.name, "user@"), ".service")
	id, err := strconv.ParseUint(number, 10, 32)
	return int(id), err == nil && u.manager == systemManager && u.name == "user@"+number+".service"
}

// canDelegate is false for what only holds other units.
func (u unit) canDelegate() bool {
	_, isManager := u.managedUser()
	return !u.isSlice() && !isManager
}

// place is where a cgroup lies among systemd's units.
type place struct {
	units []unit   // from the outermost slice inwards; none outside systemd's trees
	below []string // the directories beneath the last unit
}

// placeOf takes the names that lead down from the root of a hierarchy.
func placeOf(names []string) place {
	var p place
	manager, path := systemManager, ""
	for ; len(names) > 0; names = names[1:] {
		path += "/" + names[0]
		// systemd puts "_" before a name that could clash with a control file.
		u := unit{strings.TrimPrefix(names[0], "_"), path, manager}
		if u.kind() == "" {
			break
		}
		p.units = append(p.units, u)
		if uid, ok := u.managedUser(); ok {
			manager = uid
		} else if !u.isSlice() {
			names = names[1:]
			break
		}
	}
	p.below = names
	return p
}

func (p place) unit() unit { return p.units[len(p.units)-1] }

// move is a way from a unit into a new scope.
type move struct {
	manager int
	slice   string
	leaves  []unit // whose limits would no longer hold, outermost first
}

// leavesLogin reports whether a user goes from a session to their user manager.
func (m move) leavesLogin() bool {
	return m.manager != systemManager && m.leaves[0].manager == systemManager
}

// nearestMove finds the slice for a scope that leaves the fewest units behind.
// ok is false if a user could only get a scope far from where they are.
func (p place) nearestMove(uid int) (m move, ok bool) {
	m.manager = uid
	if uid == 0 {
		m.manager = systemManager
	}
	from := p.unit()
	if m.manager != systemManager && from.manager != m.manager {
		// A user manager lives beside its user's sessions, under the same slice.
		isLogin := strings.HasPrefix(from.name, "session-") && from.kind() == "Scope" &&
			filepath.Dir(from.path) == userSlice(uid)
		return move{uid, "app.slice", []unit{from}}, isLogin
	}
	m.slice = "-.slice"
	m.leaves = p.units[slices.IndexFunc(p.units, func(u unit) bool { return u.manager == m.manager }):]
	for len(m.leaves) > 0 && m.leaves[0].isSlice() {
		m.slice, m.leaves = m.leaves[0].name, m.leaves[1:]
	}
	return m, len(m.leaves) > 0
}

func userSlice(uid int) string { return "/user.slice/user-" + strconv.Itoa(uid) + ".slice" }
