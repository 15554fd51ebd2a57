// Gatherer adds a gatherer of its own, acct_gather_filesystem/disk, through the
// public API. It runs a command and prints the node's disk traffic meanwhile:
//
//	go run ./examples/gatherer dd if=/dev/zero of=zeros bs=1M count=8 conv=fsync
//
// With -conf, that file's AcctGatherFilesystemType chooses the gatherer.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

func main() {
	log.SetFlags(0)
	confFile := flag.String("conf", "", "a `file` in slurm.conf syntax (default: AcctGatherFilesystemType=disk)")
	flag.Parse()
	conf := &jobstep.Conf{}
	conf.Set("AcctGatherFilesystemType", "disk")
	if *confFile != "" {
		var err error
		if conf, err = jobstep.LoadConf(*confFile); err != nil {
			log.Fatal(err)
		}
	}
	if flag.NArg() == 0 {
		log.Fatal("usage: gatherer [-conf FILE] COMMAND...")
	}

	cmd := exec.Command(flag.Arg(0), flag.Args()[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	usage, err := measure(context.Background(), conf, fsacct.Config{}, cmd.Run)
	fmt.Println(usage)
	if err != nil {
		log.Fatal(err)
	}
}

// measure returns what the configured gatherer counts while work runs.
func measure(ctx context.Context, conf *jobstep.Conf, cfg fsacct.Config, work func() error) (jobstep.Usage, error) {
	registry, err := jobstep.NewRegistry(diskPlugin(cfg), fsacct.LustrePlugin(cfg), fsacct.NFSPlugin(cfg), fsacct.NonePlugin())
	if err != nil {
		return jobstep.Usage{}, err
	}
	gatherer, _, err := fsacct.PluginType.Choose(ctx, registry, conf)
	if err != nil {
		return jobstep.Usage{}, err
	}
	defer gatherer.Close()
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: jobstep.FilesystemSource, Gatherer: gatherer}},
		Conf:    conf,
	})
	if err != nil {
		return jobstep.Usage{}, err
	}
	defer sampler.Close()

	id := jobstep.MustStepID("1.0")
	if err := sampler.AddStep(ctx, id, 1); err != nil {
		return jobstep.Usage{}, err
	}
	workErr := work()
	summary, err := sampler.Finish(ctx, id)
	return summary.Usage, errors.Join(workErr, err)
}
