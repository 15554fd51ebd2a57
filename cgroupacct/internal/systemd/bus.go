package systemd

import (
	"context"
	"fmt"
	"strconv"

	sdbus "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/opencontainers/cgroups/systemd"
)

const systemdName = "org.freedesktop.systemd1"

// buses asks systemd's managers about their units. Unlike the connection of
// opencontainers/cgroups, these end with a context and can be closed. They are
// not go-systemd's, which leaks a goroutine if the context ends as it connects.
type buses struct {
	ctx   context.Context
	uid   int
	conns map[int]*dbus.Conn // by manager
}

func newBuses(ctx context.Context, uid int) *buses { return &buses{ctx, uid, map[int]*dbus.Conn{}} }

// reaches is false for the units of another user's manager, and of root's.
func (b *buses) reaches(u unit) bool {
	return u.manager == systemManager || u.manager == b.uid && b.uid != 0
}

// systemdObject returns something that a manager serves, by its path below the manager's.
func (b *buses) systemdObject(manager int, path string) (_ dbus.BusObject, err error) {
	conn := b.conns[manager]
	if conn == nil {
		dial := b.dialUser
		if manager == systemManager {
			dial = b.dialSystem
		}
		if conn, err = dial(); err != nil {
			return nil, err
		}
		b.conns[manager] = conn
	}
	return conn.Object(systemdName, dbus.ObjectPath("/org/freedesktop/systemd1"+path)), nil
}

func (b *buses) identity() dbus.Auth { return dbus.AuthExternal(strconv.Itoa(b.uid)) }

// dialSystem lets root do without a bus, as systemctl and the scope's request do.
func (b *buses) dialSystem() (*dbus.Conn, error) {
	conn, busErr := dbus.ConnectSystemBus(dbus.WithContext(b.ctx), dbus.WithAuth(b.identity()))
	if busErr == nil {
		return conn, nil
	}
	if b.uid == 0 {
		if conn, err := dbus.Dial("unix:path=/run/systemd/private", dbus.WithContext(b.ctx)); err == nil {
			if conn.Auth([]dbus.Auth{b.identity()}) == nil {
				return conn, nil
			}
			_ = conn.Close()
		}
	}
	return nil, fmt.Errorf("connect to the system bus: %w", busErr)
}

// dialUser never launches a bus, as the D-Bus library would where it finds none.
func (b *buses) dialUser() (*dbus.Conn, error) {
	address, err := systemd.DetectUserDbusSessionBusAddress()
	if err != nil {
		return nil, noUserManager(errNoUserBus)
	}
	conn, err := dbus.Connect(address, dbus.WithContext(b.ctx), dbus.WithAuth(b.identity()))
	if err != nil {
		return nil, noUserManager(err)
	}
	return conn, nil
}

var errNoUserBus = failure.Unsupported("there is no $XDG_RUNTIME_DIR/bus and no $DBUS_SESSION_BUS_ADDRESS")

func noUserManager(cause error) error {
	return failure.Mendable{
		Problem: "the user manager does not answer: " + cause.Error(),
		Remedy:  "install libpam-systemd and dbus-user-session and log in again (su and sudo -u are no logins)",
	}
}

// properties returns those that belong to the unit's type.
func (b *buses) properties(u unit) (properties map[string]any, err error) {
	object, err := b.systemdObject(u.manager, "/unit/"+sdbus.PathBusEscape(u.name))
	if err != nil {
		return nil, err
	}
	var variants map[string]dbus.Variant
	err = object.CallWithContext(b.ctx, "org.freedesktop.DBus.Properties.GetAll", 0, systemdName+"."+u.kind()).Store(&variants)
	if err != nil && u.manager != systemManager {
		err = noUserManager(err)
	}
	properties = make(map[string]any, len(variants))
	for name, variant := range variants {
		properties[name] = variant.Value()
	}
	return properties, err
}

// defaultTasksMax returns the limit of a unit that sets none.
func (b *buses) defaultTasksMax(manager int) (limit uint64, err error) {
	object, err := b.systemdObject(manager, "")
	if err == nil {
		err = object.CallWithContext(b.ctx, "org.freedesktop.DBus.Properties.Get", 0, systemdName+".Manager", "DefaultTasksMax").Store(&limit)
	}
	return limit, err
}

func (b *buses) close() {
	for _, conn := range b.conns {
		_ = conn.Close()
	}
}
