package influxdb

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

// encoder writes samples in InfluxDB's line protocol.
type encoder struct {
	commonTags string // ",host=n1,cluster=c"
	grouped    bool
	tagUID     bool
}

func newEncoder(cfg Config) (encoder, error) {
	reserved := []string{"", "host", "job", "step", "task", "scope", "fs", "time", "value", "delta"}
	if cfg.TagUID {
		reserved = append(reserved, "uid")
	}
	common, err := appendTag(nil, "host", cfg.Hostname)
	for _, key := range slices.Sorted(maps.Keys(cfg.Tags)) {
		if slices.Contains(reserved, key) || key[0] == '_' {
			return encoder{}, fmt.Errorf("tag %q: that name is reserved", key)
		}
		if err == nil {
			common, err = appendTag(common, key, cfg.Tags[key])
		}
	}
	return encoder{string(common), cfg.Grouped, cfg.TagUID}, err
}

var tagEscaper = strings.NewReplacer(",", `\,`, " ", `\ `, "=", `\=`)

// appendTag leaves out an empty tag, which the protocol forbids.
func appendTag(to []byte, key, value string) ([]byte, error) {
	if value == "" {
		return to, nil
	}
	for _, text := range []string{key, value} {
		// Servers disagree on what a backslash means, and none reads an escaped newline.
		if strings.ContainsFunc(text, unicode.IsControl) || strings.Contains(text, `\`) || !utf8.ValidString(text) || len(text) > 1024 {
			return to, fmt.Errorf("tag %.80q=%.80q: want at most 1,024 bytes of UTF-8 with no control character or backslash", key, value)
		}
	}
	return append(to, ","+tagEscaper.Replace(key)+"="+tagEscaper.Replace(value)...), nil
}

// encode calls emit with each line of a sample, which lasts until emit returns,
// and skip for each point that cannot be written.
func (e encoder) encode(s *jobstep.Sample, emit func(line []byte), skip func(error)) {
	tags := []byte(e.commonTags)
	tags, _ = appendTag(tags, "job", s.Step.Job()) // ids hold nothing that it refuses
	tags, _ = appendTag(tags, "step", s.Step.Step())
	if e.tagUID && s.UID != nil {
		tags = strconv.AppendUint(append(tags, ",uid="...), uint64(*s.UID), 10)
	}
	stamp := " " + strconv.FormatInt(s.Time.UnixNano(), 10) + "\n"
	task := ",task=all"
	if s.Task != jobstep.WholeStep {
		task = ",task=" + strconv.Itoa(s.Task)
	}
	if s.Scope == jobstep.NodeScope {
		task += ",scope=node"
	}

	var line []byte
	for m, value := range s.Usage.All() {
		delta, isCounter := s.Delta.Get(m)
		if !plainName(m.Name) || max(value, delta) > math.MaxInt64 {
			skip(fmt.Errorf("metric %.80q=%d: InfluxDB needs a valid metric name and a signed 64-bit value", m.Name, value))
			continue
		}
		line = append(append(append(line[:0], m.Name...), tags...), task...)
		line = append(strconv.AppendUint(append(line, " value="...), value, 10), 'i')
		if isCounter {
			line = append(strconv.AppendUint(append(line, ",delta="...), delta, 10), 'i')
		}
		line = append(line, stamp...)
		emit(line)

		// Slurm's dataset is written once for each file system, beside this one of its metrics.
		fsType, isReadBytes := strings.CutSuffix(m.Name, "_read_bytes")
		if isReadBytes && isFileSystem(s, fsType) {
			e.encodeForSlurm(s.Delta, fsType, string(tags)+",fs="+fsType, stamp, emit)
		}
	}
}

// isFileSystem also knows fsacct's samples under another name, as when a manager
// gives Lustre and NFS an interval each.
func isFileSystem(s *jobstep.Sample, fsType string) bool {
	if strings.EqualFold(s.Source, jobstep.FilesystemSource) {
		return true
	}
	_, hasGaps := s.Usage.Get(fsacct.MetricsOf(fsType).Gaps)
	return hasGaps && s.Scope == jobstep.NodeScope
}

// encodeForSlurm writes Slurm's Filesystem dataset: the traffic since the last
// sample. Each field has the type that Slurm gives it, or a database that Slurm
// has written to would refuse it. MiB are not rounded, so that they add up.
func (e encoder) encodeForSlurm(delta jobstep.Usage, fsType, tags, stamp string, emit func(line []byte)) {
	metrics := fsacct.MetricsOf(fsType)
	var fields []string
	for _, f := range []struct {
		name   string
		metric jobstep.Metric
	}{{"Reads", metrics.Reads}, {"ReadMB", metrics.ReadBytes}, {"Writes", metrics.Writes}, {"WriteMB", metrics.WriteBytes}} {
		n, ok := delta.Get(f.metric)
		if !ok || n > math.MaxInt64 {
			continue
		}
		value := strconv.FormatUint(n, 10)
		if f.metric.Unit == jobstep.Bytes {
			value = strconv.FormatFloat(float64(n)/(1<<20), 'f', -1, 64)
		} else if e.grouped {
			value += "i"
		}
		if e.grouped {
			fields = append(fields, f.name+"="+value)
		} else {
			emit([]byte(f.name + tags + ",task=Filesystem value=" + value + stamp))
		}
	}
	if len(fields) > 0 {
		emit([]byte("filesystem" + tags + " " + strings.Join(fields, ",") + stamp))
	}
}

// plainName is true of every valid metric's name, which needs no escaping.
func plainName(name string) bool {
	if name == "" || len(name) > 64 {
		return false
	}
	isLetter := func(r rune) bool { return 'a' <= r && r <= 'z' }
	isDigit := func(r rune) bool { return '0' <= r && r <= '9' }
	needsEscape := func(r rune) bool { return !isLetter(r) && !isDigit(r) && r != '_' }
	return isLetter(rune(name[0])) && !strings.ContainsFunc(name, needsEscape)
}
