// Package errkind makes errors that match a standard one, but have their own text.
package errkind

// New returns an error that reads as text and matches kind.
func New(text string, kind error) error { return &kindError{text, kind} }

type kindError struct {
	text string
	kind error
}

func (e *kindError) Error() string { return e.text }
func (e *kindError) Unwrap() error { return e.kind }
