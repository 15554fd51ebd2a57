package fsacct_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/jobstep/jobstep/fsacct"
)

func ExampleMeter() {
	// A hand-made tree stands in for a Lustre client. On a real one, leave Root empty.
	root, err := os.MkdirTemp("", "lustre")
	check(err)
	defer os.RemoveAll(root)
	mount := filepath.Join(root, "sys/kernel/debug/lustre/llite/scratch-ffff888000001000")
	check(os.MkdirAll(mount, 0o755))
	check(os.WriteFile(mount+"/stats", []byte("write_bytes 45 samples [bytes] 27 8192 176653\n"), 0o644))

	lustre, err := fsacct.OpenLustre(fsacct.Config{Root: root})
	check(err)
	defer lustre.Close()
	meter, err := lustre.Start(context.Background())
	check(err)

	// The step writes 4 KiB twice.
	check(os.WriteFile(mount+"/stats", []byte("write_bytes 47 samples [bytes] 27 8192 184845\n"), 0o644))

	report, err := meter.Read(context.Background())
	check(err)
	for _, m := range report.Mounts {
		fmt.Printf("%s: %d bytes in %d writes\n", m.Name, m.Total.WriteBytes, m.Total.Writes)
	}
	// Output: scratch: 8192 bytes in 2 writes
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
