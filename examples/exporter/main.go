// Command exporter serves each job's memory and CPU time, and the node's Lustre
// traffic, to Prometheus. It reads jobstep's cgroups and Slurm's, and changes
// nothing.
//
//	exporter -listen 127.0.0.1:9731
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/fsacct"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

type options struct {
	listen, sysroot string
	trusted         []uint32 // the users whose cgroups may hold a manager's tree
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("exporter: ")
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	} else if err != nil {
		log.Printf("%v (exporter -h lists the flags)", err)
		os.Exit(2)
	}
	listener, err := net.Listen("tcp", opts.listen)
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("serving http://%s/metrics", listener.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err = serve(ctx, listener, opts, log.Default())
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func parseOptions(args []string) (options, error) {
	o := options{trusted: []uint32{0, uint32(os.Geteuid())}}
	f := flag.NewFlagSet("exporter", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.StringVar(&o.listen, "listen", "127.0.0.1:9731", "serve /metrics at `HOST:PORT`, without authentication")
	f.StringVar(&o.sysroot, "sysroot", "", "read cgroups and Lustre counters from proc/ and sys/ in `DIR`")
	f.Func("trust", "also find the jobs of a manager that runs as `UID` (repeats)", func(s string) error {
		uid, err := strconv.ParseUint(s, 10, 32)
		if err != nil {
			return errors.New("want a user's number, as id -u prints it")
		}
		o.trusted = append(o.trusted, uint32(uid))
		return nil
	})
	if err := f.Parse(args); err != nil {
		if errors.Is(err, flag.ErrHelp) {
			f.SetOutput(os.Stdout)
			f.Usage()
		}
		return o, err
	}
	if f.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q", f.Arg(0))
	}
	// To net.Listen, an empty address means every interface.
	if _, port, _ := net.SplitHostPort(o.listen); port == "" {
		return o, fmt.Errorf("-listen %q: want HOST:PORT", o.listen)
	}
	if _, err := os.Stat(o.sysroot + "/."); err != nil {
		return o, fmt.Errorf("-sysroot: %w", err)
	}
	return o, nil
}

// serve answers scrapes until ctx ends, and closes the listener.
func serve(ctx context.Context, listener net.Listener, opts options, logger *log.Logger) error {
	defer listener.Close()
	lustre, err := fsacct.OpenLustre(fsacct.Config{Root: opts.sysroot, AllowAbsent: true})
	if err != nil {
		return err
	}
	c := &collector{opts: opts, lustre: lustre, logger: logger, logged: map[string]string{}}
	defer c.close()
	registry := prometheus.NewRegistry()
	if err := registry.Register(c); err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: logger}))
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute, ErrorLog: logger}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
