package cgroupacct

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/internal/slurmconf"
)

// site is what a site's cgroup.conf and slurm.conf say of limits and figures.
// The zero value changes nothing.
type site struct {
	constrainRAM, constrainSwap, constrainCores, constrainDevices answer

	ramPercent, swapPercent float64      // of the allocated memory
	minRAM, maxRAM          jobstep.Size // of a limit that the site sets; a maxRAM of 0 is none
	maxTotal                jobstep.Size // likewise, of memory and swap together
	unreserved              jobstep.Size // the node's memory less its MemSpecLimit, or 0 without one
	swappiness              int
	hasSwappiness           bool
	sharing                 proctree.Sharing
	privateTmp              bool
}

// answer is the value of a yes-or-no key.
type answer int

const (
	unanswered answer = iota
	yes
	no
)

const (
	maxPercent    = 1e6
	defaultMinRAM = 30 << 20 // Slurm's
)

func readSite(conf *jobstep.Conf) (site, error) {
	configured := nodeMemory(conf, "RealMemory")
	if configured == 1<<20 {
		configured = 0 // Slurm's default, which sites also spell out: memory is not scheduled
	}
	s := site{ramPercent: 100, minRAM: defaultMinRAM, maxRAM: configured}
	if reserved := nodeMemory(conf, "MemSpecLimit"); 0 < reserved && reserved < configured {
		s.unreserved = configured - reserved
	}
	var errs []error
	read := func(key string, parse func(value string) error) {
		setting, _ := conf.Lookup(key)
		if setting.Value == "" {
			return
		}
		if err := parse(strings.TrimSpace(setting.Value)); err != nil {
			errs = append(errs, setting.Wrap(fmt.Errorf("%w, found %.40q", err, setting.Value)))
		}
	}
	constraint := func(key string, a *answer) {
		read(key, a.parse)
		if *a == yes && lacksTaskCgroup(conf) {
			*a = unanswered
		}
	}
	constraint("ConstrainRAMSpace", &s.constrainRAM)
	constraint("ConstrainSwapSpace", &s.constrainSwap)
	constraint("ConstrainCores", &s.constrainCores)
	constraint("ConstrainDevices", &s.constrainDevices)
	read("AllowedRAMSpace", percentInto(&s.ramPercent))
	read("AllowedSwapSpace", percentInto(&s.swapPercent))
	read("MinRAMSpace", s.parseMinRAM)
	read("MaxRAMPercent", shareOfNodeInto(&s.maxRAM, configured))
	read("MaxSwapPercent", shareOfNodeInto(&s.maxTotal, configured))
	read("MemorySwappiness", s.parseSwappiness)
	read("JobAcctGatherParams", s.parseGatherParams)
	s.privateTmp = wantsPrivateTmp(conf)
	return s, cmp.Or(errs...)
}

// lacksTaskCgroup reports whether Slurm would pass over the Constrain keys. A manager
// that has a cgroup.conf and no slurm.conf names no TaskPlugin, and means them all the same.
func lacksTaskCgroup(conf *jobstep.Conf) bool {
	plugins := wordsOf(strings.ToLower(conf.Get("TaskPlugin")))
	return len(plugins) > 0 && !slices.Contains(plugins, "task/cgroup") && !slices.Contains(plugins, "cgroup")
}

// overruledKeys returns the Constrain keys that say yes in vain.
func overruledKeys(conf *jobstep.Conf) (overruled []jobstep.Setting) {
	for _, key := range limitKeys {
		var a answer
		setting, _ := conf.Lookup(key)
		_ = a.parse(strings.TrimSpace(setting.Value)) // readSite tells of a bad one
		if strings.HasPrefix(key, "Constrain") && a == yes && lacksTaskCgroup(conf) {
			overruled = append(overruled, setting)
		}
	}
	return overruled
}

// constrains reports whether the site has limits, which take cgroups.
func (s site) constrains() bool {
	return slices.Contains([]answer{s.constrainRAM, s.constrainSwap, s.constrainCores, s.constrainDevices}, yes)
}

func (a *answer) parse(value string) error {
	switch strings.ToLower(value) {
	case "yes", "true", "up", "1":
		*a = yes
	case "no", "false", "down", "0":
		*a = no
	default:
		return errors.New("want yes or no")
	}
	return nil
}

func percentInto(percent *float64) func(string) error {
	return func(value string) (err error) {
		*percent, err = strconv.ParseFloat(strings.TrimSuffix(value, "%"), 64)
		inRange := *percent >= 0 && *percent <= maxPercent
		if err != nil || !inRange {
			return fmt.Errorf("want a percentage from 0 to %.0f", maxPercent)
		}
		return nil
	}
}

// parseMinRAM takes a bare number for MiB, as Slurm does.
func (s *site) parseMinRAM(value string) (err error) {
	if strings.Trim(value, "0123456789") == "" {
		value += "M"
	}
	if s.minRAM, err = jobstep.ParseSize(value); err != nil || s.minRAM > maxMemoryLimit {
		return errors.New("want a number of MiB, such as 30")
	}
	return nil
}

// shareOfNodeInto reads a percentage of the node's memory, which is the physical one
// unless it is configured.
func shareOfNodeInto(share *jobstep.Size, configured jobstep.Size) func(string) error {
	return func(value string) error {
		var percent float64
		if err := percentInto(&percent)(value); err != nil {
			return err
		}
		var node syscall.Sysinfo_t
		if err := syscall.Sysinfo(&node); err != nil {
			return err
		}
		physical := jobstep.Size(node.Totalram) * jobstep.Size(node.Unit)
		*share = max(percentOf(cmp.Or(configured, physical), percent), minMemoryLimit)
		return nil
	}
}

// nodeMemory returns a key in MiB of this host's NodeName line, or 0.
func nodeMemory(conf *jobstep.Conf, key string) jobstep.Size {
	host, _ := os.Hostname() // without one, no line matches
	short, _, _ := strings.Cut(host, ".")
	var byDefault string
	for _, line := range conf.Records("NodeName") {
		memory, _ := line.Lookup(key)
		hostnames, _ := line.Lookup("NodeHostname")
		hosts := cmp.Or(hostnames.Value, line[0].Value)
		switch text := cmp.Or(memory.Value, byDefault); {
		case strings.EqualFold(line[0].Value, "DEFAULT"):
			byDefault = text
		case slurmconf.ListsHost(hosts, short) || slurmconf.ListsHost(hosts, host):
			mebibytes, err := strconv.ParseUint(text, 10, 40)
			if err != nil {
				return 0
			}
			return jobstep.Size(mebibytes << 20)
		}
	}
	return 0
}

func percentOf(size jobstep.Size, percent float64) jobstep.Size {
	return min(jobstep.Size(min(float64(size)*percent/100, maxMemoryLimit)), maxMemoryLimit)
}

func (s *site) parseSwappiness(value string) error {
	swappiness, err := strconv.Atoi(value)
	if err != nil || swappiness < 0 {
		return errors.New("want a whole number from 0 to 100")
	}
	s.swappiness, s.hasSwappiness = min(swappiness, 100), true // as Slurm does
	return nil
}

// swappinessInForce is nil unless the site has set one, and ConstrainSwapSpace with it.
func (s site) swappinessInForce() *int {
	if !s.hasSwappiness || s.constrainSwap != yes {
		return nil
	}
	return &s.swappiness
}

func (s *site) parseGatherParams(value string) error {
	words := wordsOf(strings.ToLower(value))
	// Old releases of Slurm spelt it NoShare.
	usePss, noShared := slices.Contains(words, "usepss"), slices.Contains(words, "noshared") || slices.Contains(words, "noshare")
	switch {
	case usePss && noShared:
		return errors.New("want UsePss or NoShared but not both")
	case usePss:
		s.sharing = proctree.CountInProportion
	case noShared:
		s.sharing = proctree.CountNoShared
	}
	return nil
}

// wordsOf splits a list such as "UsePss, OverMemoryKill".
func wordsOf(list string) []string { return strings.Fields(strings.ReplaceAll(list, ",", " ")) }
