package jobstep_test

import (
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func confFromText(t require.TestingT, text string) *jobstep.Conf {
	conf, err := jobstep.ParseConf("x.conf", strings.NewReader(text))
	require.NoError(t, err)
	return conf
}

func TestLaterSettingWins(t *testing.T) {
	conf := confFromText(t, "Host=a\nHOST=b")
	assert.Equal(t, "b", conf.Get("host"))
	conf.Set(" host ", `c #"`)
	assert.Equal(t, `c #"`, conf.Get("Host"))
	assert.Equal(t, []jobstep.Setting{
		{Key: "Host", Value: "a", File: "x.conf", Line: 1},
		{Key: "HOST", Value: "b", File: "x.conf", Line: 2},
		{Key: "host", Value: `c #"`},
	}, conf.All("hOsT"))
}

func TestEmptyConf(t *testing.T) {
	loaded, err := jobstep.LoadConf()
	require.NoError(t, err)
	for _, conf := range []*jobstep.Conf{nil, {}, loaded} {
		_, ok := conf.Lookup("A")
		assert.False(t, ok)
		assert.Empty(t, conf.Get("A"))
		assert.Empty(t, conf.All("A"))
		assert.Empty(t, conf.Records("A"))
	}
}

func TestPairsOfARecordAreNotGlobal(t *testing.T) {
	for _, key := range strings.Fields("NodeName PartitionName NodeSet DownNodes FrontendName SwitchName BlockName Name") {
		for _, before := range []string{"", "Other=1 "} {
			conf := confFromText(t, "Port=1\n"+before+key+"=x Port=2 port=3")
			assert.Equal(t, "1", conf.Get("Port"))
			records := conf.Records(strings.ToUpper(key))
			require.Len(t, records, 1)
			port, _ := records[0].Lookup("PORT")
			assert.Equal(t, "3", port.Value)
		}
	}
}

func TestConfHandsOutCopies(t *testing.T) {
	conf := confFromText(t, "A=1")
	conf.All("A")[0].Value = "changed"
	conf.Records("A")[0][0].Value = "changed"
	assert.Equal(t, "1", conf.Get("A"))
	assert.Equal(t, "1", conf.Records("A")[0][0].Value)
}

func TestSettingWrap(t *testing.T) {
	err := jobstep.Setting{Key: "Pass", Value: "secret", File: "x.conf", Line: 3}.Wrap(fs.ErrInvalid)
	assert.EqualError(t, err, "x.conf:3: Pass: invalid argument")
	assert.ErrorIs(t, err, fs.ErrInvalid)
	assert.EqualError(t, jobstep.Setting{Key: "Pass"}.Wrap(fs.ErrInvalid), "Pass: invalid argument")
}

func TestConfLayoutNeverChangesValues(t *testing.T) {
	escape := strings.NewReplacer(`\`, `\\`, "#", `\#`)
	seeded.Check(t, func(t *rapid.T) {
		pick := func(choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "layout") }
		newline := pick("\n", "\r\n", "\r")
		text := pick("", "\ufeff")
		var want []jobstep.Setting
		for i, value := range rapid.SliceOfN(rapid.StringMatching(`[a-cé=,#\\' \t]{0,8}`), 1, 10).Draw(t, "values") {
			s := jobstep.Setting{Key: fmt.Sprint("Key", i), Value: value, File: "x.conf", Line: 1 + strings.Count(text, newline)}
			want = append(want, s)
			quote := pick("", `"`)
			if value == "" || strings.ContainsAny(value, " \t") {
				quote = `"`
			}
			text += s.Key + pick("=", " = ", "\t=", "+=") + quote + escape.Replace(value) + quote
			text += strings.ReplaceAll(pick(" ", "\n", "\n\n\t", " \\\n", " \\ # why\n", "# a=\"b \\\n"), "\n", newline)
		}
		conf := confFromText(t, text)
		for _, s := range want {
			require.Equal(t, []jobstep.Setting{s}, conf.All(strings.ToUpper(s.Key)))
		}
	})
}

func TestConfUnread(t *testing.T) {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader("A=1\nB=1\nB=2\nHost=x\nNodeName=n1 Port=7\nLate=1"))
	require.NoError(t, err)
	conf.Get("a")
	conf.All("HOST")
	conf.Records("NodeName")
	conf.Get("Late")
	conf.Set("Late", "2")
	assert.Equal(t, []jobstep.Setting{{Key: "B", Value: "2", File: "slurm.conf", Line: 3}, {Key: "Late", Value: "2"}}, conf.Unread())
	assert.Empty(t, (*jobstep.Conf)(nil).Unread())
}
