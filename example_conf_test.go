package jobstep_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/jobstep/jobstep"
)

func ExampleLoadConf() {
	conf, err := jobstep.LoadConf("internal/testdata/site/slurm.conf", "internal/testdata/site/cgroup.conf")
	if err != nil {
		log.Fatal(err)
	}
	conf.Set("CgroupMountpoint", "/cgroup") // such as from a command line

	fmt.Println(conf.Get("jobacctgathertype"))
	fmt.Println(conf.Get("CgroupMountpoint"))
	for _, host := range conf.All("SlurmctldHost") {
		fmt.Println(host.Value)
	}
	// Output:
	// jobacct_gather/cgroup
	// /cgroup
	// ctl1(10.0.0.1)
	// ctl2
}

func ExampleConf_Records() {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader(`
NodeName=n[1-4] Port=7000
NodeName=gpu1   Port=7001  # in the test rack
`))
	if err != nil {
		log.Fatal(err)
	}
	for _, node := range conf.Records("NodeName") {
		if port, ok := node.Lookup("Port"); ok {
			fmt.Println(node[0].Value, port.Value)
		}
	}
	// Output:
	// n[1-4] 7000
	// gpu1 7001
}

func ExampleSetting_Wrap() {
	conf, err := jobstep.ParseConf("site.conf", strings.NewReader("ScratchSize=lots"))
	if err != nil {
		log.Fatal(err)
	}
	if setting, ok := conf.Lookup("ScratchSize"); ok {
		if _, err := jobstep.ParseSize(setting.Value); err != nil {
			fmt.Println(setting.Wrap(err))
		}
	}
	// Output:
	// site.conf:1: ScratchSize: jobstep: size "lots": want whole bytes, or a number with K, M, G or T, such as 32M or 1.5G
}

func ExampleParseSize() {
	size, err := jobstep.ParseSize("1.5G")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(uint64(size), size)
	// Output: 1610612736 1.5 GiB
}
