# shellcheck shell=bash disable=SC2015,SC2016
# The first thing that runs on the cluster. It travels on ssh's command line, without its comments.
# Arguments: the laptop's version, a name for the laptop, `fresh` or `kept`, a script, and its own.
# Names that are used after the login's variables have been set begin with hpcdl.
hpcdl_version=$1 laptop=$2 age=$3 hpcdl_script=$4
shift 4
printf '\036started\036'

# ssh's shell has read no profile, so it may lack `module` and the scheduler's commands.
# A login shell gives its environment, and its noise goes nowhere.
export HPCDL_LOGIN='unset HPCDL_LOGIN PWD OLDPWD SHLVL TERM SSH_TTY SSH_AUTH_SOCK DISPLAY
printf "\0#login\n"; export -p; export -pf; umask -p
for limit in c l n s; do echo "ulimit -S$limit $(ulimit -S$limit)"; done; printf "\0"'
log_in() {
    local alone line="exec bash --norc -c 'eval \"\$HPCDL_LOGIN\"'"
    alone=$(command -v setsid)
    case $SHELL in
        *csh) $alone "$SHELL" -l <<<"$line" ;;
        *) $alone "${SHELL:-bash}" -l "$@" -c "$line" </dev/null ;;
    esac 2>/dev/null
    printf '\0#over\0' # a daemon that it started may keep the pipe open
}
read_login() {
    while IFS= read -r -d '' -t 120 login; do
        [[ $login == '#login'* ]] && return
        [[ $login == '#over' ]] && break
    done
    login=
    return 1
}

# A profile can take seconds, so polling uses what this connection last found.
kept=${XDG_RUNTIME_DIR:-${XDG_STATE_HOME:-$HOME/.local/state}}/hpcdl/logins/$laptop
[[ $age == kept && -f $kept ]] && login=$(<"$kept")
if [[ $login != *"#$SSH_CONNECTION." ]]; then
    # Most of a ~/.bashrc is for interactive shells. But one may start tmux or another shell.
    read_login < <(log_in -i) || read_login < <(log_in) || printf '\036no-login\036'
    [[ $login ]] && (
        umask 077
        mkdir -p "${kept%/*}" && printf '%s#%s.' "$login" "$SSH_CONNECTION" >"$kept.$$" &&
            mv -f "$kept.$$" "$kept" || rm -f "$kept.$$"
    ) 2>/dev/null
fi
unset HPCDL_LOGIN
eval "$login" 2>/dev/null
export SHLVL=3 # or each `bash -c` would take itself for ssh's shell, and read ~/.bashrc

hpcdl_cores=${HPCDL_PROJECTS:-hpcdl-projects}
hpcdl_cores=${hpcdl_cores/#\~/$HOME}
[[ $hpcdl_cores == /* ]] || hpcdl_cores=$HOME/$hpcdl_cores
hpcdl_cores=$hpcdl_cores/.core
[[ $hpcdl_script ]] && eval "$hpcdl_script"

for hpcdl in "$hpcdl_cores/$hpcdl_version/bin/hpcdl" "$(type -P hpcdl)" "$HOME/.local/bin/hpcdl"; do
    if [[ -x $hpcdl ]]; then
        printf '\036found %s\036' "$hpcdl"
        exec "$hpcdl" --remote-call "$@"
    fi
done
exit 127
