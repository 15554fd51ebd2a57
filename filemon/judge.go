package filemon

import (
	"errors"
	"io/fs"
	"math"
	"syscall"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

// A checkResult is all that one check learned.
type checkResult struct {
	state hostfs.State
	err   error  // why there is no state
	mount string // where the file is

	onNFS bool

	outage        error  // why the storage could not have served the job
	storageUnseen error  // why an outage cannot be ruled out
	warning       string // the same, if the job is to be blamed anyway
	storageIsBusy bool   // the next check may show that an outage has begun

	counterGrew bool
	counterErr  error
}

// A finding is what a check's result means.
type finding uint8

const (
	foundLife finding = iota
	foundNoChange
	foundNoBeatYet
	foundMissing
	foundUnreadable
	foundOutage
)

// health is what a watch's handler has been told. Life leads from every state
// back to healthy. The other ways between them are:
//
//	healthy, awaitingFile  -- the last miss -->       jobBlamed
//	healthy, awaitingFile  -- an outage -->           storageDown
//	jobBlamed              -- an outage -->           jobBlamedStorageDown
//	storageDown            -- the file is missing --> awaitingFile
//	storageDown, awaitingFile -- the file is seen --> healthy
//	jobBlamedStorageDown   -- the storage answers --> jobBlamed
type health uint8

const (
	healthy health = iota
	jobBlamed
	storageDown
	jobBlamedStorageDown
	awaitingFile // the storage is back, and Recovered waits for a sight of the file
)

func (h health) blamesJob() bool      { return h == jobBlamed || h == jobBlamedStorageDown }
func (h health) outageReported() bool { return h == storageDown || h == jobBlamedStorageDown }

// A verdict is what follows from a check.
type verdict struct {
	alert     Reason // "" for none
	lookAgain bool   // soon, before believing that the file is gone
	putOff    bool   // the alert is left to the next check
}

// judge takes in the result of a check.
func (w *watch) judge(result *checkResult, now moment) verdict {
	found := w.interpret(result)
	if found == foundOutage {
		return w.judgeOutage(now)
	}
	if w.awaitsStorage() {
		w.needRare().settledAt = now + settleTime
	}
	isMiss := w.isMiss(found, now) && !w.mayFollowRestart(found, result, now)
	justVanished := found == foundMissing && w.presence == present
	w.remember(result, now)

	if found == foundLife {
		w.misses, w.activeAt = 0, now
		return w.becomeHealthy()
	}
	if w.health.blamesJob() {
		return w.judgeBlamedJob(found, isMiss)
	}
	if w.health != healthy && found == foundNoChange {
		return w.becomeHealthy()
	}
	if w.health == storageDown {
		w.health = awaitingFile
	}
	if !isMiss {
		return verdict{}
	}
	if justVanished && w.nextMissBlames() {
		// The check may have fallen between a delete and a create.
		return verdict{lookAgain: true}
	}
	return w.judgeMiss(found, result.storageIsBusy, now)
}

func (w *watch) interpret(result *checkResult) finding {
	switch {
	case result.outage != nil:
		return foundOutage
	case result.counterGrew, w.fileShowsLife(result):
		return foundLife
	case result.counterErr != nil:
		// The counter that could not be read may be the one that grows.
		return foundOutage
	case result.storageUnseen != nil:
		return foundOutage
	case result.err == nil:
		return foundNoChange
	case errors.Is(result.err, errNoBeat):
		return foundNoBeatYet
	case isMissing(result.err):
		return foundMissing
	}
	return foundUnreadable
}

// isMiss reports whether a check that found no life counts against the job.
func (w *watch) isMiss(found finding, now moment) bool {
	if w.excused {
		return false
	}
	if found != foundNoChange {
		return now >= w.graceEnd
	}
	// A slow check may have seen the file only just before this one did.
	tooSoon := w.presence == present && now-w.seenAt < w.shortestGap()
	return !tooSoon
}

// mayFollowRestart is true of an error that a server gives while it is starting.
// An NFS server may also export a directory before its file system is mounted there.
func (w *watch) mayFollowRestart(found finding, result *checkResult, now moment) bool {
	isDoubtful := found == foundUnreadable || (found == foundMissing && result.onNFS)
	return isDoubtful && w.rare != nil && now < w.rare.settledAt
}

// nextMissBlames reports whether the job has used up its allowance.
func (w *watch) nextMissBlames() bool { return w.misses >= w.allowed-1 }

// remember keeps a result for the next check to compare with.
func (w *watch) remember(result *checkResult, now moment) {
	w.excused = false
	if w.rare != nil {
		w.rare.inOutage = false
	}
	switch {
	case result.err == nil:
		w.last, w.seen, w.seenAt, w.presence = result.state, true, now, present
	case isMissing(result.err):
		w.presence = absent
	case w.presence == present:
		w.presence = unknown
	}
}

func (w *watch) becomeHealthy() verdict {
	if w.health == healthy {
		return verdict{}
	}
	w.health = healthy
	return verdict{alert: Recovered}
}

func (w *watch) judgeMiss(found finding, storageIsBusy bool, now moment) verdict {
	w.countMiss()
	if w.misses < w.allowed {
		return verdict{}
	}
	returnedLate := now-w.due > w.tolerance()
	if w.misses == w.allowed && (returnedLate || storageIsBusy) {
		// What held up the check, or is holding a request, may have held up the job's write.
		return verdict{putOff: true}
	}
	w.health = jobBlamed
	return verdict{alert: found.reason()}
}

// judgeBlamedJob repeats the alert only if one about the storage came after it.
func (w *watch) judgeBlamedJob(found finding, isMiss bool) verdict {
	if isMiss {
		w.countMiss()
	}
	if w.health == jobBlamed {
		return verdict{}
	}
	w.health = jobBlamed
	return verdict{alert: found.reason()}
}

// judgeOutage reports storage that fails as late as storage that blocks: when
// it has done so for the watch's timeout.
func (w *watch) judgeOutage(now moment) verdict {
	rare := w.needRare()
	if !rare.inOutage {
		rare.inOutage, rare.outageBegan = true, w.due
	}
	w.restoreAllowance()
	if w.health.outageReported() || now-rare.outageBegan < w.timeout {
		return verdict{}
	}
	w.blameStorage()
	return verdict{alert: NotAnswering}
}

func (w *watch) blameStorage() {
	if w.health.blamesJob() {
		w.health = jobBlamedStorageDown
	} else {
		w.health = storageDown
	}
}

// restoreAllowance lets a job that could not show life start over.
func (w *watch) restoreAllowance() {
	w.excused = true
	if !w.health.blamesJob() {
		w.misses = 0
	}
}

func (w *watch) countMiss() { w.misses = min(w.misses, math.MaxInt32-1) + 1 }

// fileShowsLife compares for inequality only. The file's times come from another
// clock, which may be wrong or may step.
func (w *watch) fileShowsLife(result *checkResult) bool {
	if result.err != nil {
		return false
	}
	// A file that is back may have its old inode number, and no birth time.
	if !w.seen || w.presence == absent {
		return true
	}
	was, is := &w.last, &result.state
	birthsKnown := is.Birth != 0 && was.Birth != 0
	replaced := is.Inode != was.Inode || (birthsKnown && is.Birth != was.Birth)
	truncated := is.Size < was.Size
	return replaced || truncated || w.signs&changedSigns(was, is) != 0
}

func changedSigns(was, is *hostfs.State) Sign {
	var changed Sign
	if is.Size != was.Size {
		changed |= Size
	}
	if is.AccessSec != was.AccessSec || is.AccessNsec != was.AccessNsec {
		changed |= AccessTime
	}
	if is.ModSec != was.ModSec || is.ModNsec != was.ModNsec {
		changed |= ModTime
	}
	return changed
}

// reason names the job's fault.
func (f finding) reason() Reason {
	switch f {
	case foundMissing:
		return Missing
	case foundUnreadable:
		return Unreadable
	}
	return Stalled
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
