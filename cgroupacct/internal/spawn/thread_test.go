package spawn

import (
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestSpareThreadIsNeverTheMainOne(t *testing.T) {
	var all sync.WaitGroup
	for range 500 {
		all.Go(func() {
			assert.ErrorIs(t, OnSpareThread(func() error {
				assert.NotEqual(t, os.Getpid(), unix.Gettid())
				return os.ErrClosed
			}), os.ErrClosed)
		})
	}
	all.Wait()
}
