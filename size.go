package jobstep

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// Size is a number of bytes that reads and prints the way people write it. A
// *Size can be given to [flag.TextVar].
type Size uint64

const sizeSuffixes = "KMGTPE"

// Both cases are spelled out because (?i) would also take the Kelvin sign for K.
// It is compiled at first use, since that would slow the start of every keeper.
var sizeSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})[\t\p{Zs}]*(?:([KMGTPEkmgtpe])[Ii]?)?[Bb]?$`)
})

// ParseSize reads "4096", "32M", "1.5G" or "512MiB". As in Slurm, every suffix
// is a power of 1,024 and may be in any case. A bare number is bytes, and a
// fraction of a byte is rounded up.
func ParseSize(s string) (Size, error) {
	parts := sizeSyntax().FindStringSubmatch(strings.TrimSpace(s))
	fractionOfBytes := parts != nil && parts[2] == "" && strings.Contains(parts[1], ".")
	if parts == nil || fractionOfBytes {
		return 0, fmt.Errorf("jobstep: size %.40q: want whole bytes, or a number with K, M, G or T, such as 32M or 1.5G", s)
	}
	whole, fraction, _ := strings.Cut(parts[1], ".")
	n, _ := new(big.Int).SetString(whole+fraction, 10)
	if parts[2] != "" {
		n.Lsh(n, uint(10*(1+strings.Index(sizeSuffixes, strings.ToUpper(parts[2])))))
	}
	// Round up, so that a tiny size never becomes 0, which often means "no limit".
	scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(len(fraction))), nil)
	n.Add(n, scale).Sub(n, big.NewInt(1)).Quo(n, scale)
	if !n.IsUint64() {
		return 0, fmt.Errorf("jobstep: size %.60q: must be less than 16 EiB", s)
	}
	return Size(n.Uint64()), nil
}

// String rounds for people to read: "512 B", "64.2 MiB".
func (s Size) String() string {
	if s < 1024 {
		return fmt.Sprintf("%d B", uint64(s))
	}
	value, suffix := float64(s)/1024, 0
	for ; value >= 1023.95; suffix++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", value, sizeSuffixes[suffix])
}

// MarshalText returns the exact number of bytes.
func (s Size) MarshalText() ([]byte, error) { return strconv.AppendUint(nil, uint64(s), 10), nil }

// UnmarshalText is [ParseSize].
func (s *Size) UnmarshalText(text []byte) error {
	parsed, err := ParseSize(string(text))
	if err == nil {
		*s = parsed
	}
	return err
}
