package cgroupacct

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
)

// site is what a site's cgroup.conf and slurm.conf say of limits and figures.
// The zero value changes nothing.
type site struct {
	constrainRAM, constrainSwap, constrainCores, constrainDevices answer

	ramPercent, swapPercent float64 // of the allocated memory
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

const maxPercent = 1e6

func readSite(conf *jobstep.Conf) (site, error) {
	s := site{ramPercent: 100}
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
	read("ConstrainRAMSpace", s.constrainRAM.parse)
	read("ConstrainSwapSpace", s.constrainSwap.parse)
	read("ConstrainCores", s.constrainCores.parse)
	read("ConstrainDevices", s.constrainDevices.parse)
	read("AllowedRAMSpace", percentInto(&s.ramPercent))
	read("AllowedSwapSpace", percentInto(&s.swapPercent))
	read("MemorySwappiness", s.parseSwappiness)
	read("JobAcctGatherParams", s.parseGatherParams)
	return s, cmp.Or(errs...)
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

func (s *site) parseSwappiness(value string) error {
	swappiness, err := strconv.Atoi(value)
	if err != nil || swappiness < 0 || swappiness > 100 {
		return errors.New("want a whole number from 0 to 100")
	}
	s.swappiness, s.hasSwappiness = swappiness, true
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
