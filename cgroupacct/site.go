package cgroupacct

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
)

// site is what a site's cgroup.conf and slurm.conf say of limits and figures.
// The zero value changes nothing.
type site struct {
	constrainRAM, constrainSwap, constrainCores, constrainDevices answer

	ramPercent, swapPercent float64      // of the allocated memory
	minRAM, maxRAM          jobstep.Size // of a limit that the site sets; a maxRAM of 0 is none
	swappiness              int
	hasSwappiness           bool
	sharing                 proctree.Sharing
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
	s := site{ramPercent: 100, minRAM: defaultMinRAM}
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
	read("MaxRAMPercent", s.parseMaxRAM)
	read("MemorySwappiness", s.parseSwappiness)
	read("JobAcctGatherParams", s.parseGatherParams)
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

func (s *site) parseMaxRAM(value string) error {
	var percent float64
	if err := percentInto(&percent)(value); err != nil {
		return err
	}
	var node syscall.Sysinfo_t
	if err := syscall.Sysinfo(&node); err != nil {
		return err
	}
	s.maxRAM = max(percentOf(jobstep.Size(node.Totalram)*jobstep.Size(node.Unit), percent), minMemoryLimit)
	return nil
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
