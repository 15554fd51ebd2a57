package cgroupacct

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	sdbus "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"github.com/opencontainers/cgroups/systemd"
)

// buses asks systemd's managers about their units. Unlike the connection of
// opencontainers/cgroups, these end with a context and can be closed.
type buses struct {
	ctx   context.Context
	uid   int
	conns map[int]*sdbus.Conn // by manager
}

func newBuses(ctx context.Context, uid int) *buses { return &buses{ctx, uid, map[int]*sdbus.Conn{}} }

// reaches is false for the units of another user's manager, and of root's.
func (b *buses) reaches(u unit) bool {
	return u.manager == systemManager || u.manager == b.uid && b.uid != 0
}

func (b *buses) connect(manager int) (conn *sdbus.Conn, err error) {
	if conn = b.conns[manager]; conn != nil {
		return conn, nil
	}
	if manager == systemManager {
		if conn, err = sdbus.NewWithContext(b.ctx); err != nil {
			return nil, fmt.Errorf("connect to the system bus: %w", err)
		}
	} else if conn, err = sdbus.NewConnection(b.dialUser); err != nil {
		return nil, noUserManager(err)
	}
	b.conns[manager] = conn
	return conn, nil
}

// dialUser never launches a bus, as the D-Bus library would where it finds none.
func (b *buses) dialUser() (*dbus.Conn, error) {
	address, err := systemd.DetectUserDbusSessionBusAddress()
	if err != nil {
		return nil, errNoUserBus
	}
	return dbus.Connect(address, dbus.WithContext(b.ctx), dbus.WithAuth(dbus.AuthExternal(strconv.Itoa(b.uid))))
}

var errNoUserBus = unsupported("there is no $XDG_RUNTIME_DIR/bus and no $DBUS_SESSION_BUS_ADDRESS")

func noUserManager(cause error) error {
	return mendable{
		"the user manager does not answer: " + cause.Error(),
		"install libpam-systemd and dbus-user-session and log in again (su and sudo -u are no logins)",
	}
}

// properties returns those that belong to the unit's type.
func (b *buses) properties(u unit) (map[string]any, error) {
	conn, err := b.connect(u.manager)
	if err != nil {
		return nil, err
	}
	properties, err := conn.GetUnitTypePropertiesContext(b.ctx, u.name, u.kind())
	if err != nil && u.manager != systemManager {
		err = noUserManager(err)
	}
	return properties, err
}

// defaultTasksMax returns the limit of a unit that sets none.
func (b *buses) defaultTasksMax(manager int) (uint64, error) {
	conn, err := b.connect(manager)
	if err != nil {
		return 0, err
	}
	text, err := conn.GetManagerProperty("DefaultTasksMax")
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimPrefix(text, "@t "), 10, 64)
}

func (b *buses) close() {
	for _, conn := range b.conns {
		conn.Close()
	}
}
