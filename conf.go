package jobstep

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jobstep/jobstep/internal/slurmconf"
)

// Setting is one Key=Value pair and the place it came from.
type Setting struct {
	Key   string // as it was spelled
	Value string // without quotes or escapes
	File  string // "" for a value given to [Conf.Set]
	Line  int
}

// Wrap returns err with the setting's file, line and key in front, for a plugin
// that finds a value wrong. It leaves out the value, which may be a password.
func (s Setting) Wrap(err error) error {
	if s.File == "" {
		return fmt.Errorf("%s: %w", s.Key, err)
	}
	return fmt.Errorf("%s:%d: %s: %w", s.File, s.Line, s.Key, err)
}

// Record is the pairs of one line, such as "NodeName=n[1-4] Port=7000".
type Record []Setting

// Lookup returns the last pair with the given key, in any case.
func (r Record) Lookup(key string) (Setting, bool) {
	for _, s := range slices.Backward(r) {
		if strings.EqualFold(s.Key, key) {
			return s, true
		}
	}
	return Setting{}, false
}

// Conf is configuration in slurm.conf syntax. Keys match in any case, a later
// value wins, and unknown keys are kept for plugins to read.
//
// The zero Conf is empty, and a nil *Conf reads as empty. A Conf may be read
// from many goroutines, but not while Set runs.
type Conf struct {
	lines    []Record
	settings map[string][]Setting    // by lower-case key
	read     map[string]*atomic.Bool // whether that key was asked for since it was last set
}

// LoadConf reads files in order into one Conf, such as a site's slurm.conf,
// cgroup.conf and acct_gather.conf. With no paths it returns an empty Conf.
//
// A relative Include is looked for in the directory of the file given here and
// then beside the file that includes it; "%c" in it is the ClusterName in lower
// case. Include cycles are refused, as is input past 32 MiB, 1,048,576 pairs,
// 10,000 files or 32 levels of Include. Errors give the file and line.
//
// A path given here may be a pipe that already has a writer, as a shell's <(...)
// has. An Include must name a regular file, so that it cannot block.
func LoadConf(paths ...string) (*Conf, error) {
	conf := new(Conf)
	loader := conf.loader()
	for _, path := range paths {
		if err := loader.LoadFile(path); err != nil {
			return nil, fmt.Errorf("jobstep: %w", err)
		}
	}
	return conf, nil
}

// ParseConf is [LoadConf] for text that is not in a file. The name stands in
// errors, and its directory is where a relative Include is looked for.
func ParseConf(name string, r io.Reader) (*Conf, error) {
	conf := new(Conf)
	if err := conf.loader().Load(name, r); err != nil {
		return nil, fmt.Errorf("jobstep: %w", err)
	}
	return conf, nil
}

func (c *Conf) loader() *slurmconf.Loader {
	return &slurmconf.Loader{
		Add: func(pairs []slurmconf.Pair) {
			line := make(Record, len(pairs))
			for i, pair := range pairs {
				line[i] = Setting(pair)
			}
			c.add(line)
		},
		ClusterName: func() string { return c.Get("ClusterName") },
	}
}

// recordKeys start lines whose further pairs describe one object, so that a
// partition's MaxTime or a node's Port is not taken for a global setting.
var recordKeys = []string{"nodename", "partitionname", "nodeset", "downnodes", "frontendname", "switchname", "blockname", "name"}

func (c *Conf) add(line Record) {
	c.lines = append(c.lines, line)
	if c.settings == nil {
		c.settings = make(map[string][]Setting)
		c.read = make(map[string]*atomic.Bool)
	}
	for i, s := range line {
		key := strings.ToLower(s.Key)
		c.settings[key] = append(c.settings[key], s)
		if c.read[key] == nil {
			c.read[key] = new(atomic.Bool)
		}
		c.read[key].Store(false)
		if slices.Contains(recordKeys, key) {
			if i > 0 {
				c.lines = append(c.lines, line[i:]) // or no call could reach the further pairs
			}
			break
		}
	}
}

// Set gives key a value that wins over all earlier ones. The value is taken as
// it is, without quotes, escapes or comments.
func (c *Conf) Set(key, value string) { c.add(Record{{Key: strings.TrimSpace(key), Value: value}}) }

// Get returns the value of key, or "" if it has none.
func (c *Conf) Get(key string) string {
	s, _ := c.Lookup(key)
	return s.Value
}

// Lookup returns the last setting of key.
func (c *Conf) Lookup(key string) (Setting, bool) { return Record(c.use(key)).Lookup(key) }

// All returns every setting of a key that repeats, such as SlurmctldHost, in order.
func (c *Conf) All(key string) []Setting { return slices.Clone(c.use(key)) }

// use returns a key's settings, and notes that they were asked for.
func (c *Conf) use(key string) []Setting {
	if c == nil {
		return nil
	}
	key = strings.ToLower(key)
	if read := c.read[key]; read != nil {
		read.Store(true)
	}
	return c.settings[key]
}

// Unread returns the last setting of each key that no Get, Lookup, All or Records
// has asked for, in order of key. Once everything that takes this Conf is open,
// those are the keys without effect, such as a misspelt one.
func (c *Conf) Unread() []Setting {
	if c == nil {
		return nil
	}
	var unread []Setting
	for _, key := range slices.Sorted(maps.Keys(c.settings)) {
		if settings := c.settings[key]; !c.read[key].Load() {
			unread = append(unread, settings[len(settings)-1])
		}
	}
	return unread
}

// Records returns, in order, the lines that start with key. On a line that
// starts with NodeName, PartitionName, NodeSet, DownNodes, FrontendName,
// SwitchName, BlockName or Name, this is the only way to the further pairs.
func (c *Conf) Records(key string) []Record {
	if len(c.use(key)) == 0 {
		return nil
	}
	var records []Record
	for _, line := range c.lines {
		if strings.EqualFold(line[0].Key, key) {
			records = append(records, slices.Clone(line))
		}
	}
	return records
}
