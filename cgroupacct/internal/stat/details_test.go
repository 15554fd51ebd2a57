package stat

import (
	"io/fs"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// textFiles is a host that has only these files. An empty one refuses to be read.
type textFiles struct {
	cgroupfs.Files
	text map[string]string
}

func (f textFiles) Stat(path string) (cgroupfs.Info, error) {
	if _, ok := f.text[path]; !ok {
		return cgroupfs.Info{}, fs.ErrNotExist
	}
	return cgroupfs.Info{}, nil
}

func (f textFiles) ReadFile(path string) ([]byte, error) {
	if _, err := f.Stat(path); err != nil {
		return nil, err
	}
	if f.text[path] == "" {
		return nil, syscall.EOPNOTSUPP
	}
	return []byte(f.text[path]), nil
}

func detailsOf(text map[string]string) (string, error) {
	var usage jobstep.Usage
	err := ReadDetails(textFiles{text: text}, []cgroupfs.Cgroup{{Hierarchy: &cgroupfs.Hierarchy{V2: true}, Dir: "/job"}}, &usage)
	return usage.String(), err
}

func TestStackedDevicesCountOnce(t *testing.T) {
	const traffic = " rbytes=4096 wbytes=512 rios=2 wios=1 dbytes=0\n"
	got, err := detailsOf(map[string]string{
		"/job/io.stat":            "253:0" + traffic + "9:0" + traffic + "7:0 8:0" + traffic,
		"/sys/dev/block/253:0/dm": "", "/sys/dev/block/9:0/md": "",
	})
	require.NoError(t, err)
	assert.Equal(t, "block_reads=2 block_read_bytes=4096 block_writes=1 block_write_bytes=512", got)
}

func TestPressureThatIsSwitchedOffIsAbsent(t *testing.T) {
	got, err := detailsOf(map[string]string{"/job/cpu.pressure": ""})
	require.NoError(t, err)
	assert.Empty(t, got)
}

func TestMalformedDetailSparesTheOthers(t *testing.T) {
	got, err := detailsOf(map[string]string{"/job/cpu.stat": "nr_periods many\n", "/job/pids.peak": "\ufeff3\r\n"})
	require.ErrorContains(t, err, "/job/cpu.stat: want a name and a whole number")
	assert.Equal(t, "pids_peak=3", got)
}
