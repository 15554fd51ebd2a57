package slurmconf

import (
	"encoding/binary"
	"os"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// confPairs prints every pair as Key=<Value>, with " | " between lines.
func confPairs(c [][]Pair) string {
	var lines []string
	for _, line := range c {
		var pairs []string
		for _, s := range line {
			pairs = append(pairs, s.Key+"=<"+s.Value+">")
		}
		lines = append(lines, strings.Join(pairs, " "))
	}
	return strings.Join(lines, " | ")
}

func parseConfText(text string) ([][]Pair, error) {
	var lines [][]Pair
	loader := Loader{Add: func(line []Pair) { lines = append(lines, line) }, ClusterName: func() string { return "" }}
	if err := loader.Load("x.conf", strings.NewReader(text)); err != nil {
		return nil, err
	}
	return lines, nil
}

func assertConfPairs(t *testing.T, cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		c, err := parseConfText(text)
		if assert.NoError(t, err, "%q", text) {
			assert.Equal(t, want, confPairs(c), "%q", text)
		}
	}
}

// Each value is what scontrol show config printed on Slurm 22.05 and 24.11.
func TestConfReadsAsSlurmDoes(t *testing.T) {
	assertConfPairs(t, map[string]string{
		"A= B=/x":            "A=<B=/x>",
		"A+=a":               "A=<a>",
		"A *= a":             "A=<a>",
		"A=a#b":              "A=<a>",
		`A=a\#b\\c\d`:        `A=<a#b\cd>`,
		`A="a"b`:             `A=<"a"b>`,
		`A=a="b#c`:           `A=<a="b>`,
		"A='a'":              "A=<'a'>",
		"A=a,\\\nb":          "A=<a,b>",
		"# c \\\nB=/x":       "B=</x>",
		"A=a\\\n#c\nB=/x":    "A=<a> | B=</x>",
		"A=a\\\n#c \\\nB=/x": "A=<a> | B=</x>",
	})
}

func TestConfSyntax(t *testing.T) {
	assertConfPairs(t, map[string]string{
		"":                             "",
		" \n\t# only a comment":        "",
		"A=1\tB = 2  C =3 # D=4":       "A=<1> B=<2> C=<3>",
		"A=\nB= # none\nC=\"\" D=1":    "A=<> | B=<> | C=<> D=<1>",
		"AuthInfo = socket=/x,ttl=5":   "AuthInfo=<socket=/x,ttl=5>",
		"A-=1 B/=2 c-d.e_f=3":          "A=<1> B=<2> c-d.e_f=<3>",
		`A="two  words" B=1`:           "A=<two  words> B=<1>",
		`A = "a # b" # c "d`:           "A=<a # b>",
		`A="a\#b"#c`:                   "A=<a#b>",
		`A=abc==" # comment`:           `A=<abc==">`,
		`A="a","b" B=1`:                `A=<"a","b"> B=<1>`,
		"A=1 \\  \nB=2 \\ # why\nC=3":  "A=<1> B=<2> C=<3>",
		"A=\"a \\\n#b\"":               "A=<a #b>",
		"A=a\\\\\nB=1":                 `A=<a\> | B=<1>`,
		"A=1 \\":                       "A=<1>",
		"A=1 \\\n\nB=2":                "A=<1> | B=<2>",
		"A=\u00a01\u00a0B=2":           "A=<1> B=<2>",
		"A=Größe B=caf\xe9 # \xff\x00": "A=<Größe> B=<caf\xe9>",
		"Include = x\nIncluded=y":      "Include=<x> | Included=<y>",
	})
}

func TestConfErrorsGiveTheLineAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"\n\nword":                  `x.conf:3: want Key=Value, found "word"`,
		"A=1\r\n=2":                 `x.conf:2: want Key=Value, found "="`,
		"[main]":                    `x.conf:1: want Key=Value, found "[main]"`,
		"A\u200b=1":                 `x.conf:1: want Key=Value, found "A\u200b="`,
		"A\x00=\x001\x00":           `x.conf:1: want Key=Value, found "A\x00="`,
		"A=1 \\\n B=2 \\\n C=a b":   `x.conf:3: C: text that is not Key=Value follows the value; a value with spaces needs "quotes"`,
		"A=\"open\nB=\"":            "x.conf:1: A: the quote is never closed",
		`A="a b"c`:                  "x.conf:1: A: a space must follow the closing quote",
		"A=“a b”":                   `x.conf:1: A: the value starts with a typographic quote; use "`,
		"A=a\x00":                   "x.conf:1: A: the value holds a NUL byte; is this a text file?",
		"Include # nothing":         "x.conf:1: Include: no file is named",
		"Include %c\nClusterName=a": "x.conf:1: Include: %c needs ClusterName to be set first",
	} {
		c, err := parseConfText(text)
		assert.EqualError(t, err, want)
		assert.Nil(t, c)
	}
}

func TestConfErrorsKeepPasswordsOut(t *testing.T) {
	for _, text := range []string{"Pass=my secret", `Pass="secret`, "Pass:secret", "Pass secret", "Paß=secret", "Pass=“secret”"} {
		_, err := parseConfText(text)
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func confAsUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestConfAsEditorsSaveIt(t *testing.T) {
	const clean = "# site\nA=1 \\\n  B=\"é 😀\"\n\nC=3\n"
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	for name, text := range map[string]string{
		"clean":            clean,
		"no final newline": strings.TrimSpace(clean),
		"trailing space":   strings.ReplaceAll(clean, "\n", " \t\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"BOM and CRLF":     "\ufeff" + crlf,
		"concatenated":     strings.Replace(clean, "C", "\ufeffC", 1),
		"UTF-16LE":         confAsUTF16(crlf, binary.LittleEndian),
		"UTF-16BE":         confAsUTF16(crlf, binary.BigEndian),
	} {
		c, err := parseConfText(text)
		require.NoError(t, err, name)
		assert.Equal(t, [][]Pair{
			{{"A", "1", "x.conf", 2}, {"B", "é 😀", "x.conf", 3}},
			{{"C", "3", "x.conf", 5}},
		}, c, name)
	}
}

// FuzzParseConf checks that what was read can be written and read again.
func FuzzParseConf(f *testing.F) {
	nodes, err := os.ReadFile("../testdata/site/conf.d/alpha.conf")
	require.NoError(f, err)
	for _, seed := range []string{string(nodes), `A+="a # b" B=\#\\ C="a"b`, "\xff\xfeA\x00=\x001\x00", "A= \\ #\r\nB="} {
		f.Add(seed)
	}
	escape := strings.NewReplacer(`\`, `\\`, "#", `\#`)
	f.Fuzz(func(t *testing.T, text string) {
		decoded, err := decode([]byte(text))
		require.NoError(t, err)
		for line := range logicalLines(decoded) {
			if _, ok := line.includePath(); ok {
				t.Skip("it would read the host's files")
			}
		}
		c, err := parseConfText(text)
		if err != nil {
			require.Regexp(t, `^x\.conf:[1-9]\d*: .*$`, err.Error())
			return
		}
		for _, line := range c {
			for _, s := range line {
				require.Positive(t, s.Line)
				value := escape.Replace(s.Value)
				if !strings.Contains(value, `"`) {
					value = `"` + value + `"`
				}
				again, err := parseConfText("Key=" + value)
				require.NoError(t, err)
				require.Equal(t, s.Value, again[0][0].Value)
			}
		}
	})
}
