// Package errkind makes errors that match a standard one, but have their own text,
// and tells the kinds that no standard error stands for.
package errkind

import "errors"

// New returns an error that reads as text and matches kind.
func New(text string, kind error) error { return &kindError{text, kind} }

type kindError struct {
	text string
	kind error
}

func (e *kindError) Error() string { return e.text }
func (e *kindError) Unwrap() error { return e.kind }

// Mendable is something that the host lacks, with what to do about it. It
// matches [errors.ErrUnsupported], and its Cause if it has one.
type Mendable struct {
	Problem, Remedy string
	Cause           error
}

func (e Mendable) Error() string { return e.Problem + "; " + e.Remedy }
func (e Mendable) Unwrap() error { return errors.Join(errors.ErrUnsupported, e.Cause) }
