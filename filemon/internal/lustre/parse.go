package lustre

import (
	"fmt"
	"strconv"
	"strings"
)

// A connection is what a target's state means for those who use it.
type connection uint8

const (
	connected connection = iota
	// A healthy client drops an idle connection after 20 s, and renews it on demand.
	connecting
	lost
	// switchedOff is often for good. A file on such a target fails with ESHUTDOWN.
	switchedOff
)

// parseState reads "<target>_UUID\t<state>", with "\tDEACTIVATED" after it if
// the site has switched the target off.
func parseState(text string) (state string, means connection, err error) {
	fields := strings.Fields(text)
	if len(fields) == 3 && fields[2] == "DEACTIVATED" {
		return fields[1], switchedOff, nil
	}
	if len(fields) == 2 {
		switch state := fields[1]; state {
		case "FULL", "IDLE":
			return state, connected, nil
		case "NEW", "CONNECTING":
			return state, connecting, nil
		case "CLOSED", "DISCONN", "REPLAY", "REPLAY_LOCKS", "REPLAY_WAIT", "RECOVER", "EVICTED":
			return state, lost, nil
		}
	}
	return "", 0, fmt.Errorf("unknown state of a target: %.80q", text)
}

// parseLabelled adds up the numbers of the lines such as "  inflight: 2". Each
// label must have one, unless there is no text at all.
func parseLabelled(text string, labels ...string) (sum uint64, err error) {
	if text == "" {
		return 0, nil
	}
	for _, label := range labels {
		_, rest, _ := strings.Cut(text, label+":")
		value, _, _ := strings.Cut(rest, "\n")
		n, err := strconv.ParseUint(strings.TrimSpace(value), 10, 32)
		if err != nil {
			return 0, fmt.Errorf("no number follows %q in %.80q", label, text)
		}
		sum += n
	}
	return sum, nil
}

// completed counts the replies that a target has given. Only a change matters.
type completed struct{ requests, transfers uint64 }

// parseStats reads lines such as "ost_read  16 samples [usecs] 470 3126 20067".
// It passes over pings, connects and statfs, which a server answers while it sits
// on all else.
func parseStats(text string) (done completed, err error) {
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		service, request, _ := strings.Cut(fields[0], "_")
		isRequest := service == "ost" || service == "mds" || service == "ldlm"
		if !isRequest || request == "connect" || request == "disconnect" || request == "statfs" {
			continue
		}
		if len(fields) < 3 {
			return completed{}, fmt.Errorf("a line of a target's stats is cut short: %.80q", line)
		}
		count, err := strconv.ParseUint(fields[1], 10, 64)
		if err != nil {
			return completed{}, fmt.Errorf("a line of a target's stats has no count: %.80q", line)
		}
		done.requests += count
		if request == "read" || request == "write" {
			done.transfers += count
		}
	}
	return done, nil
}
