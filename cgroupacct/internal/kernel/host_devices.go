package kernel

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/cgroups"
	_ "github.com/opencontainers/cgroups/devices" // teaches its managers device rules
	devices "github.com/opencontainers/cgroups/devices/config"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/errkind"
)

// allDevices is how the v1 files spell every device. While it is allowed,
// devices.list shows only this, whatever single devices are denied.
const allDevices = "a *:* rwm"

func (host) FindDevice(path string) (Device, error) {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return Device{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	kind := st.Mode & unix.S_IFMT
	if kind != unix.S_IFCHR && kind != unix.S_IFBLK {
		return Device{}, fmt.Errorf("%s is not a device; name each device file", path)
	}
	number := uint64(st.Rdev) //nolint:unconvert // it is narrower on MIPS
	return Device{kind == unix.S_IFBLK, int64(unix.Major(number)), int64(unix.Minor(number))}, nil
}

func (d Device) rule(allow bool) *devices.Rule {
	rule := &devices.Rule{Type: devices.CharDevice, Major: d.Major, Minor: d.Minor, Permissions: "rwm", Allow: allow}
	if d.Block {
		rule.Type = devices.BlockDevice
	}
	return rule
}

func (h host) LimitDevices(c cgroupfs.Cgroup, rules DeviceRules) error {
	// There opencontainers would report success without having set anything.
	if userns.RunningInUserNS() {
		if rules.IsZero() {
			return nil
		}
		return errkind.New("device rules cannot be set inside a user namespace", errors.ErrUnsupported)
	}
	var err error
	if c.V2 {
		err = h.limitDevicesV2(c, rules)
	} else {
		err = h.limitDevicesV1(c, rules)
	}
	if err == nil {
		err = h.noteDeviceRules(c, rules)
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOSYS) {
		return fmt.Errorf("%w; device rules need root, and on cgroup v2 the bpf system call: %w", err, errors.ErrUnsupported)
	}
	return err
}

// rulesAttribute holds a copy of a cgroup's device rules, since the kernel does not
// tell them: v2 has only a program, and v1 lists no denials. Only root can write it.
const rulesAttribute = "trusted.jobstep.devices"

func (h host) noteDeviceRules(c cgroupfs.Cgroup, rules DeviceRules) error {
	// Lifting rules where there are none takes no privilege.
	if noted, err := h.DeviceRules(c); err == nil && noted.Equal(rules) {
		return nil
	}
	text, err := json.Marshal(rules)
	if err == nil {
		err = unix.Setxattr(c.Dir, rulesAttribute, text, 0)
	}
	if err != nil {
		return &fs.PathError{Op: "note the device rules of", Path: c.Dir, Err: err}
	}
	return nil
}

func (host) DeviceRules(c cgroupfs.Cgroup) (rules DeviceRules, err error) {
	text := make([]byte, 64<<10) // the most that an attribute can hold
	n, err := unix.Getxattr(c.Dir, rulesAttribute, text)
	if err == nil {
		err = json.Unmarshal(text[:n], &rules)
	}
	if err != nil && !errors.Is(err, unix.ENODATA) {
		return rules, &fs.PathError{Op: "read the device rules of", Path: c.Dir, Err: err}
	}
	return rules, nil
}

func (h host) limitDevicesV2(c cgroupfs.Cgroup, rules DeviceRules) error {
	list := []*devices.Rule{{
		Type: devices.WildcardDevice, Major: devices.Wildcard, Minor: devices.Wildcard,
		Permissions: "rwm", Allow: len(rules.Allow) == 0,
	}}
	for _, d := range rules.Allow {
		list = append(list, d.rule(true))
	}
	for _, d := range rules.Deny {
		list = append(list, d.rule(false))
	}
	return keepingMemoryLock(func() error { return h.setResources(c, nil, &cgroups.Resources{Devices: list}) })
}

var memoryLock sync.Mutex // the limit belongs to the whole process

// keepingMemoryLock undoes what opencontainers does to load a device program: it
// lifts RLIMIT_MEMLOCK for good. No child may be forked meanwhile.
func keepingMemoryLock(load func() error) error {
	memoryLock.Lock()
	defer memoryLock.Unlock()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return err
	}
	return errors.Join(load(), unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit))
}

// limitDevicesV1 writes the files itself. opencontainers begins every list of
// denials by allowing all devices, which the kernel refuses in a cgroup that has
// children, or whose parent allows only some.
func (h host) limitDevicesV1(c cgroupfs.Cgroup, rules DeviceRules) error {
	info, err := h.Stat(c.Dir)
	if err != nil {
		return err
	}
	if !info.HasSubdirs {
		if err := h.inheritDevices(c); err != nil {
			return err
		}
	}
	if len(rules.Allow) > 0 {
		if err := h.allowOnly(c, rules.Allow); err != nil {
			return err
		}
	}
	for _, d := range rules.Deny {
		if err := h.WriteFile(c.File("devices.deny"), d.rule(false).CgroupString()); err != nil {
			return err
		}
	}
	return h.checkDenied(c, rules.Deny)
}

func (h host) allowedDevices(c cgroupfs.Cgroup) ([]string, error) {
	list, err := h.ReadFile(c.File("devices.list"))
	return strings.FieldsFunc(string(list), func(r rune) bool { return r == '\n' }), err
}

// inheritDevices gives a cgroup without children the rules of its parent.
func (h host) inheritDevices(c cgroupfs.Cgroup) error {
	inherited, err := h.allowedDevices(c.Parent())
	if err != nil {
		return err
	}
	// A child that has just been removed counts until the kernel has let go of it.
	err = h.WriteFile(c.File("devices.deny"), allDevices)
	pause, deadline := syncx.Backoff{Max: time.Second}, time.Now().Add(15*time.Second)
	for errors.Is(err, syscall.EINVAL) && time.Now().Before(deadline) {
		time.Sleep(pause.Next())
		err = h.WriteFile(c.File("devices.deny"), allDevices)
	}
	if err != nil {
		return err
	}
	for _, entry := range inherited {
		if err := h.WriteFile(c.File("devices.allow"), entry); err != nil {
			return err
		}
	}
	return nil
}

func (h host) allowOnly(c cgroupfs.Cgroup, allow []Device) error {
	present, err := h.allowedDevices(c)
	if err != nil {
		return err
	}
	wanted := make([]string, len(allow))
	for i, d := range allow {
		wanted[i] = d.rule(true).CgroupString()
	}
	for _, entry := range present {
		if slices.Contains(wanted, entry) {
			continue
		}
		err := h.WriteFile(c.File("devices.deny"), entry)
		if errors.Is(err, syscall.EINVAL) {
			return errkind.New("on cgroup v1 the first list of allowed devices must be given when "+c.Dir+" is made", errors.ErrUnsupported)
		} else if err != nil {
			return err
		}
	}
	for _, entry := range wanted {
		// What a cgroup above denies stays denied, as it does on v2.
		if err := h.WriteFile(c.File("devices.allow"), entry); err != nil && !errors.Is(err, syscall.EPERM) {
			return err
		}
	}
	return nil
}

// checkDenied finds the denials that the kernel accepts and then ignores: those
// of one device where a range around it is allowed.
func (h host) checkDenied(c cgroupfs.Cgroup, deny []Device) error {
	allowed, err := h.allowedDevices(c)
	if err != nil {
		return err
	}
	for _, d := range deny {
		kind := d.rule(false).Type
		ranges := []string{fmt.Sprintf("%c *:*", kind), fmt.Sprintf("%c %d:*", kind, d.Major), fmt.Sprintf("%c *:%d", kind, d.Minor)}
		for _, entry := range allowed {
			numbers := strings.TrimRight(entry, "rwm ")
			opens := strings.ContainsAny(entry[len(numbers):], "rw")
			if opens && slices.Contains(ranges, numbers) {
				return errkind.New(fmt.Sprintf("device %d:%d cannot be denied, because %s allows %q", d.Major, d.Minor, c.Dir, entry), errors.ErrUnsupported)
			}
		}
	}
	return nil
}
