# Bash completion for muster.
# shellcheck shell=bash

_muster_offer() {
    mapfile -t COMPREPLY < <(compgen "$@")
}

_muster() {
    # An option that takes a value is followed by "=" and the value's name.
    local -A options=(
        # The build puts a row here for each command, from its help.
    )
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} option names=()
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _muster_offer -W "${!options[*]} --help --version" -- "$word"
        return
    fi
    if [[ $before == -- ]]; then
        _muster_offer -c -- "$word"
        return
    fi
    # What follows "--" is another program's, and the shell offers files.
    [[ ${COMP_WORDS[1]} =~ ^[a-z]+$ && " ${COMP_WORDS[*]:1:COMP_CWORD-1} " != *" -- "* ]] || return 0
    for option in ${options[${COMP_WORDS[1]}]}; do
        names+=("${option%=*}")
        [[ $option == "$before="* ]] || continue
        case ${option#*=} in
        USER) _muster_offer -u -- "$word" ;;
        PATH | FILE | DIR) ;;
        *) compopt +o default 2>/dev/null ;;
        esac
        return 0
    done
    [[ $word != -* ]] || _muster_offer -W "${names[*]}" -- "$word"
}

complete -o default -F _muster muster
