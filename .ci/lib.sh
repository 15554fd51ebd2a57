# shellcheck shell=bash
# Shared by .ci/run and the scripts in .ci/steps.

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# need_packages PACKAGE... installs those Debian packages that are missing,
# without starting their services.
need_packages() {
	[[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]] && return
	local apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
	as_root "${apt[@]}" update
	as_root env DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 SYSTEMD_OFFLINE=1 \
		"${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# go_tool PACKAGE@VERSION builds a pinned tool once, outside go.mod, and prints its path.
go_tool() {
	local package=${1%@*} bin
	bin=${XDG_CACHE_HOME:-$HOME/.cache}/jobstep-tools/${package##*/}-${1#*@}
	[[ -x $bin/${package##*/} ]] || GOBIN=$bin go install "$1" >&2 || return
	echo "$bin/${package##*/}"
}
