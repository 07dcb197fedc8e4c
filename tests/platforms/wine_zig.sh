# The host's half of wine_zig.c. It turns Wine's paths, in which case does not count, into the host's.
count=$#
for word; do
    word=$(printf %s "$word" | sed 's|Z:||; s|\\|/|g; s|/Include$|/include|')
    [ "${previous-}" = -o ] && output=$word
    set -- "$@" "$word"
    previous=$word
done
shift "$count"
messages=$(ZIG_LOCAL_CACHE_DIR=${output%/*} "$HOST_ZIG" cc --target=x86_64-windows-gnu "$@" 2>&1)
printf '%s\n%s' "$?" "$messages" >"$output.partial"
mv "$output.partial" "$output.status"
