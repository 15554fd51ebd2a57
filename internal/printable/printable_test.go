package printable_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobstep/jobstep/internal/printable"
)

func TestString(t *testing.T) {
	for text, want := range map[string]string{
		"/bin/café -x": "/bin/café -x",
		"a\nb":         `"a\nb"`,
		"\x1b[2J":      `"\x1b[2J"`,
		"\x9b2J":       `"\x9b2J"`,
		"a\u202eb":     `"a\u202eb"`,
	} {
		assert.Equal(t, want, printable.String(text))
	}
}
