package fsacct

import (
	"math"
	"os"
	"runtime"
)

// Some I/O never reaches the counters of bytes, but leaves a trace from which the
// loss can be estimated. Lustre counts the calls of its small writes, each of which
// lies within a page. What moves through mmap, or Lustre's direct asynchronous
// I/O, shows as more bytes on the network than the counted calls account for.
//
// Nearly every job loses a little in these ways. So the totals are called too low
// only while the loss can be a real share of them, and can outgrow that again.

const (
	// negligibleShare is the loss that is passed over: one byte in this many.
	negligibleShare = 20
	// cacheAllowance is how much may be read ahead, or be left to write from
	// before the baseline. It is Lustre's usual largest transfer.
	cacheAllowance = 4 << 20
	// leastNetworkLoss keeps the odd page from marking an idle node's totals.
	leastNetworkLoss = 256 << 10
)

type byteCounts struct {
	Read    uint64 `json:"read"`
	Written uint64 `json:"written"`
}

func (c byteCounts) plus(d byteCounts) byteCounts {
	return byteCounts{saturatingAdd(c.Read, d.Read), saturatingAdd(c.Written, d.Written)}
}

// minus stops at zero.
func (c byteCounts) minus(d byteCounts) byteCounts {
	return byteCounts{saturatingSubtract(c.Read, d.Read), saturatingSubtract(c.Written, d.Written)}
}

// traces are what an account knows of I/O that its bytes may lack. They are saved.
type traces struct {
	// SkippedWrites is the mount's highest skippedWrites, and LostWrites its growth
	// since the baseline.
	SkippedWrites uint64 `json:"skipped_writes,omitempty"`
	LostWrites    uint64 `json:"lost_writes,omitempty"`

	// LastNetwork is the mount's latest network, and Network its growth.
	HasNetwork  bool       `json:"has_network,omitempty"`
	LastNetwork byteCounts `json:"last_network,omitzero"`
	Network     byteCounts `json:"network,omitzero"`
	// Unsent is what may have been written before the baseline, and sent after it.
	Unsent uint64 `json:"unsent,omitempty"`
}

func (t *traces) advance(m *Mount) {
	t.LostWrites = saturatingAdd(t.LostWrites, saturatingSubtract(m.skippedWrites, t.SkippedWrites))
	t.SkippedWrites = max(t.SkippedWrites, m.skippedWrites)
	if !m.hasNetwork {
		return
	}
	if t.HasNetwork {
		t.Network = t.Network.plus(m.network.minus(t.LastNetwork))
	} else {
		t.Unsent = min(saturatingSubtract(m.Counters.WriteBytes, m.network.Written), cacheAllowance)
	}
	t.HasNetwork, t.LastNetwork = true, m.network
}

// A loss is the most that a total of bytes can lack, as far as is known.
type loss struct {
	smallWrites uint64
	unexplained byteCounts
}

func (l loss) bytes() byteCounts { return l.unexplained.plus(byteCounts{Written: l.smallWrites}) }

func (t *traces) loss(total Counters) loss {
	// A write that ends while the kernel prints the stats file is in one of its lines
	// and not yet in the other. It takes a stream of counted writes for that.
	countedWrites := saturatingSubtract(total.Writes, t.LostWrites)
	inFlight := min(countedWrites, uint64(max(32, runtime.NumCPU())))

	// The network carries whole pages.
	explained := byteCounts{total.ReadBytes, total.WriteBytes}.plus(byteCounts{pages(total.Reads), pages(total.Writes)})
	explained = explained.plus(byteCounts{min(total.Reads, 1) * cacheAllowance, t.Unsent})
	unexplained := t.Network.minus(explained)
	if max(unexplained.Read, unexplained.Written) < leastNetworkLoss {
		unexplained = byteCounts{}
	}
	return loss{pages(saturatingSubtract(t.LostWrites, inFlight)), unexplained}
}

func pages(count uint64) (bytes uint64) {
	size := uint64(os.Getpagesize())
	return min(count, math.MaxUint64/size) * size
}

// realShares says for each direction whether the loss can be a real share of the total.
func (l *ledger) realShares() (ofReads, ofWrites bool) {
	var lost byteCounts
	for _, a := range l.Accounts {
		lost = lost.plus(a.loss(a.Total.Counters).bytes())
	}
	return lost.Read > l.Total.ReadBytes/negligibleShare, lost.Written > l.Total.WriteBytes/negligibleShare
}

// noteLosses counts a gap for each mount that has added to a loss that matters.
func (l *ledger) noteLosses() {
	ofReads, ofWrites := l.realShares()
	for _, a := range l.Accounts {
		now, before := a.loss(a.Total.Counters), a.lossBefore
		grown := now.unexplained.minus(before.unexplained)
		switch {
		case ofReads && grown.Read > 0, ofWrites && grown.Written > 0:
			l.noteGap(a, bypassed)
		case ofWrites && now.smallWrites > before.smallWrites:
			l.noteGap(a, smallWrites)
		default:
			continue
		}
		l.LossGaps++
	}
}

// hasLastingGap reports whether traffic of unknown size may have gone uncounted.
func (l *ledger) hasLastingGap() bool { return l.Gaps > l.LossGaps }

func (l *ledger) isIncomplete() bool {
	ofReads, ofWrites := l.realShares()
	return l.hasLastingGap() || ofReads || ofWrites
}
