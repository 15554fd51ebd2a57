package supervisor

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/accounts"
)

// CurrentUser returns the calling process's own user and groups.
func CurrentUser() *jobstep.User {
	self := &jobstep.User{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	groups, _ := os.Getgroups() // fails only if they change meanwhile
	for _, gid := range groups {
		self.Groups = append(self.Groups, uint32(gid))
	}
	return self
}

// Account is a user as a login would have it.
type Account struct {
	User              *jobstep.User
	Name, Home, Shell string
}

// Env returns the variables of a login: HOME, USER, LOGNAME, SHELL and a plain PATH.
func (a *Account) Env() []string {
	return []string{"HOME=" + a.Home, "USER=" + a.Name, "LOGNAME=" + a.Name, "SHELL=" + a.Shell, "PATH=/usr/local/bin:/usr/bin:/bin"}
}

// LookupUser is [LookupAccount] for the ids alone.
func LookupUser(text string) (*jobstep.User, error) {
	account, err := LookupAccount(text)
	if err != nil {
		return nil, err
	}
	return account.User, nil
}

// LookupAccount reads "USER" or "USER:GROUP", where each is a name or a number. It asks
// the host's name service, also in a program without cgo, and adds all the user's groups.
//
// A uid that the name service does not know needs the group, and gets no other. Its
// name is its number, and its home is "/".
func LookupAccount(text string) (*Account, error) {
	account, err := lookupAccount(text)
	if err != nil {
		return nil, fmt.Errorf("supervisor: user %.80q: %w", text, err)
	}
	return account, nil
}

func lookupAccount(text string) (*Account, error) {
	name, group, hasGroup := strings.Cut(text, ":")
	found, err := accounts.Lookup(name)
	isUnknownUID := errors.Is(err, accounts.ErrUnknown) && accounts.IsNumber(name)
	groups := []uint32{}
	switch {
	case isUnknownUID && !hasGroup:
		return nil, fmt.Errorf("%w; to run as it all the same, give its group too, as in %s:100", err, name)
	case isUnknownUID:
		found = accounts.Account{Name: name, Home: "/", Shell: "/bin/sh"}
		found.UID, err = accounts.ParseID(name)
	case err == nil:
		groups, err = found.Groups()
	}
	if err == nil && hasGroup {
		if found.GID, err = accounts.LookupGroup(group); err != nil {
			err = fmt.Errorf("group %.80q: %w", group, err)
		}
	}
	return &Account{&jobstep.User{UID: found.UID, GID: found.GID, Groups: groups}, found.Name, found.Home, found.Shell}, err
}
