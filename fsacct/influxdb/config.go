package influxdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/slurmconf"
)

// Config configures a [Sink]. [Plugin] fills each field that is left zero from
// the key that its comment names.
type Config struct {
	// Host is "name:port" or an http or https URL (ProfileInfluxDBHost). A bare
	// name has port 8086. It is required.
	Host string
	// Database must exist already (ProfileInfluxDBDatabase). It is required.
	Database string
	// RetentionPolicy is the database's default if empty (ProfileInfluxDBRTPolicy).
	RetentionPolicy string
	// User and Password are for basic authentication (ProfileInfluxDBUser,
	// ProfileInfluxDBPass).
	User, Password string

	// Sources names the sources whose samples are written, in any case
	// (ProfileInfluxDBDefault). Nil means all, and an empty list none.
	Sources []string
	// Grouped writes file system traffic as one "filesystem" point and not as
	// four (ProfileInfluxDBFlags=grouped_fields).
	Grouped bool
	// Hostname is the "host" tag. The default is the node's name up to its first dot.
	Hostname string
	// Tags are added to every point. ProfileInfluxDBExtraTags=cluster gives one
	// with the ClusterName.
	Tags map[string]string
	// TagUID adds a "uid" tag to the points of samples that have one
	// (ProfileInfluxDBExtraTags=uid).
	TagUID bool

	// FlushInterval is how long points may wait for a batch to fill
	// (ProfileInfluxDBFrequency). The default is 30 seconds; a negative one, or 0
	// in the configuration, sends at once. So does the end of a step.
	FlushInterval time.Duration
	// Timeout bounds one request, and Close (ProfileInfluxDBTimeout). The default
	// is 10 seconds.
	Timeout time.Duration
	// BufferSize is how many bytes may wait for the server before the oldest
	// points are dropped. The default is 32 MiB.
	BufferSize jobstep.Size

	// Logger is told once when an outage begins and once when it ends. With nil,
	// the sink is silent.
	Logger *slog.Logger
}

// Plugin returns acct_gather_profile/influxdb, which is used only where it is
// asked for by name.
func Plugin(cfg Config) jobstep.Plugin {
	info := jobstep.PluginInfo{Name: "influxdb", Description: "sends samples to an InfluxDB server", APILevel: 1, Priority: -1}
	return jobstep.SinkPluginType.Plugin(info, func(_ context.Context, conf *jobstep.Conf) (jobstep.Sink, error) {
		cfg, err := cfg.filledFrom(conf)
		if err != nil {
			return nil, fmt.Errorf("influxdb: %w", err)
		}
		sink, err := Open(cfg)
		if err != nil {
			return nil, err
		}
		return sink, nil
	})
}

func (cfg Config) filledFrom(conf *jobstep.Conf) (Config, error) {
	cfg.Host = cmp.Or(cfg.Host, conf.Get("ProfileInfluxDBHost"))
	cfg.Database = cmp.Or(cfg.Database, conf.Get("ProfileInfluxDBDatabase"))
	cfg.RetentionPolicy = cmp.Or(cfg.RetentionPolicy, conf.Get("ProfileInfluxDBRTPolicy"))
	cfg.User = cmp.Or(cfg.User, conf.Get("ProfileInfluxDBUser"))
	cfg.Password = cmp.Or(cfg.Password, conf.Get("ProfileInfluxDBPass"))

	var errs []error
	parse := func(key string, wanted bool, take func(value string) error) {
		setting, _ := conf.Lookup(key)
		if wanted && setting.Value != "" {
			if err := take(setting.Value); err != nil {
				errs = append(errs, setting.Wrap(err))
			}
		}
	}
	parse("ProfileInfluxDBDefault", cfg.Sources == nil, func(value string) (err error) {
		cfg.Sources, err = parseSources(value)
		return err
	})
	parse("ProfileInfluxDBTimeout", cfg.Timeout == 0, func(value string) (err error) {
		cfg.Timeout, err = slurmconf.ParseSeconds(value)
		return err
	})
	parse("ProfileInfluxDBFrequency", cfg.FlushInterval == 0, func(value string) error {
		interval, err := slurmconf.ParseSeconds(value)
		cfg.FlushInterval = cmp.Or(interval, -1)
		return err
	})
	parse("ProfileInfluxDBFlags", !cfg.Grouped, func(value string) error {
		for _, flag := range splitList(value) {
			if flag != "grouped_fields" {
				return fmt.Errorf("unknown flag %.40q; the only one is grouped_fields", flag)
			}
			cfg.Grouped = true
		}
		return nil
	})
	parse("ProfileInfluxDBExtraTags", cfg.Tags == nil, func(value string) error {
		for _, tag := range splitList(value) {
			switch tag {
			case "cluster":
				cfg.Tags = map[string]string{tag: strings.ToLower(conf.Get("ClusterName"))}
			case "uid":
				cfg.TagUID = true
			case "sluid", "user":
				cfg.logger().Warn("ProfileInfluxDBExtraTags names a tag that samples do not have", "tag", tag)
			default:
				return fmt.Errorf("unknown tag %.40q; the choices are cluster, sluid, uid and user", tag)
			}
		}
		return nil
	})
	return cfg, errors.Join(errs...)
}

func (cfg Config) logger() *slog.Logger { return cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)) }

func splitList(value string) []string {
	return strings.Fields(strings.ToLower(strings.ReplaceAll(value, ",", " ")))
}

func parseSources(value string) ([]string, error) {
	sources := splitList(value)
	switch {
	case slices.Equal(sources, []string{"all"}):
		return nil, nil
	case slices.Equal(sources, []string{"none"}):
		return []string{}, nil
	}
	for i, source := range sources {
		switch source {
		case "lustre": // its name in old Slurm releases
			sources[i] = jobstep.FilesystemSource
		case jobstep.TaskSource, jobstep.FilesystemSource, "taskio", "energy", "network":
		default:
			return nil, fmt.Errorf("%.40q: want All, None, or a list of Energy, Filesystem, Network, Task and TaskIO", value)
		}
	}
	return sources, nil
}

func isPlainHTTP(u *url.URL) bool {
	knownScheme := u.Scheme == "http" || u.Scheme == "https"
	return knownScheme && u.Hostname() != "" && u.RawQuery == ""
}

// writeURL returns the endpoint. Its errors leave out the host, which may hold a password.
func (cfg Config) writeURL() (*url.URL, error) {
	if cfg.Host == "" || cfg.Database == "" {
		return nil, errors.New("ProfileInfluxDBHost and ProfileInfluxDBDatabase must both be set")
	}
	host, hasScheme := cfg.Host, strings.Contains(cfg.Host, "://")
	if !hasScheme {
		host = "http://" + host
	}
	u, err := url.Parse(host)
	if err != nil || !isPlainHTTP(u) {
		return nil, errors.New("ProfileInfluxDBHost: want NAME:PORT, or an http or https URL without a query")
	}
	if !hasScheme && u.Port() == "" {
		u.Host = net.JoinHostPort(u.Hostname(), "8086")
	}
	query := url.Values{"db": {cfg.Database}, "precision": {"ns"}}
	if cfg.RetentionPolicy != "" {
		query.Set("rp", cfg.RetentionPolicy)
	}
	u = u.JoinPath("write")
	u.RawQuery = query.Encode()
	return u, nil
}
