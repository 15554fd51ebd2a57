package repocheck

import (
	"log"
	"os"
	"testing"
)

// TestMain runs every check from the top of the repository.
func TestMain(m *testing.M) {
	if err := os.Chdir("../.."); err != nil {
		log.Fatal(err)
	}
	m.Run()
}
