# shellcheck shell=bash
# Shared by .ci/run, the scripts in .ci/steps and the labs.

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# locked NAME COMMAND... runs a command while no other step or lab holds that lock.
locked() {
	local locks=${XDG_CACHE_HOME:-$HOME/.cache}/jobstep-tools
	mkdir -p "$locks"
	{ flock 8 && "${@:2}" 8>&-; } 8>"$locks/$1.lock"
}

have_packages() { [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]]; }

install_packages() {
	local apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
	as_root "${apt[@]}" update
	as_root env DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 SYSTEMD_OFFLINE=1 \
		"${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# need_packages PACKAGE... installs those Debian packages that are missing, without
# starting their services. The lock is ours because apt does not wait for its lists.
need_packages() { have_packages "$@" || locked apt install_packages "$@"; }

# go_tool PACKAGE@VERSION builds a pinned tool once, outside go.mod, and prints its path.
go_tool() {
	local package=${1%@*} bin
	bin=${XDG_CACHE_HOME:-$HOME/.cache}/jobstep-tools/${package##*/}-${1#*@}
	[[ -x $bin/${package##*/} ]] || GOBIN=$bin locked "${package##*/}" go install "$1" >&2 || return
	echo "$bin/${package##*/}"
}

# packages_with PREFIX DIRECTORY... prints the packages beneath those directories
# that have a test whose name begins so. A guest is not booted for the others.
packages_with() { grep -rl --include '*_test.go' "^func $1" "${@:2}" | xargs dirname | sort -u; }
