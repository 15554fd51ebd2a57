package fsacct

// amounts are all the counters that a ledger adds up. They are saved side by side.
type amounts struct {
	Counters
	Metadata
}

func (m *Mount) amounts() amounts { return amounts{m.Counters, m.metadata} }

func (a amounts) plus(b amounts) amounts { return a.combine(b, saturatingAdd) }

// minus stops at zero.
func (a amounts) minus(b amounts) amounts { return a.combine(b, saturatingSubtract) }

// covers reports whether no counter of a is below that of b.
func (a amounts) covers(b amounts) bool { return b.minus(a) == amounts{} }

func (a amounts) combine(b amounts, op func(x, y uint64) uint64) amounts {
	return amounts{
		Counters{op(a.Reads, b.Reads), op(a.ReadBytes, b.ReadBytes), op(a.Writes, b.Writes), op(a.WriteBytes, b.WriteBytes)},
		Metadata{op(a.Opens, b.Opens), op(a.Stats, b.Stats), op(a.Removes, b.Removes), op(a.NameChanges, b.NameChanges)},
	}
}

// saturatingAdd stops at the largest value, because a total must never fall.
func saturatingAdd(a, b uint64) uint64 { return a + min(b, ^a) }

func saturatingSubtract(a, b uint64) uint64 { return a - min(a, b) }
