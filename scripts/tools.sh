# Finds the tools that building and testing need. What is missing goes into a cache outside the
# checkout, so nothing here needs root. Source this file from the root of the checkout.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/datafusion-lance
venv=$cache/venv
latest_venv=$cache/venv-latest

target_directory() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# Lance's build scripts need protoc and its standard includes, which Debian packs separately.
protoc_works() {
    local folder status=0
    folder=$(mktemp -d)
    echo 'syntax = "proto3"; import "google/protobuf/empty.proto";
          message M { optional google.protobuf.Empty e = 1; }' >"$folder/m.proto"
    "$1" --experimental_allow_proto3_optional -I "$folder" -o "$folder/m.out" "$folder/m.proto" \
        2>/dev/null || status=1
    rm -rf "$folder"
    return $status
}

need_protoc() {
    protoc_works "${PROTOC:-protoc}" && return
    export PROTOC=$cache/protoc/bin/protoc
    protoc_works "$PROTOC" && return

    echo "protoc is missing; fetching it into $cache/protoc" >&2
    local platform
    case "$(uname -s)-$(uname -m)" in
    Linux-x86_64) platform=linux-x86_64 ;;
    Linux-aarch64) platform=linux-aarch_64 ;;
    Darwin-x86_64) platform=macos-x86_64 ;;
    Darwin-arm64) platform=macos-aarch_64 ;;
    *) echo "Install protoc for this platform, then run this again." >&2 && return 1 ;;
    esac
    # These crates hold Google's release of protoc, and Cargo is the one tool that must be here.
    local crate=protoc-bin-vendored-$platform folder
    folder=$(mktemp -d)
    printf '%s\n' '[package]' 'name = "fetch"' 'edition = "2021"' '[lib]' 'path = "lib.rs"' \
        '[workspace]' '[dependencies]' "$crate = \"=3.2.0\"" >"$folder/Cargo.toml"
    touch "$folder/lib.rs"
    cargo vendor --quiet --respect-source-config --manifest-path "$folder/Cargo.toml" \
        "$folder/vendor" >/dev/null
    mkdir -p "$cache/protoc"
    cp -R "$folder/vendor/$crate/bin" "$folder/vendor/$crate/include" "$cache/protoc"
    chmod +x "$PROTOC"
    rm -rf "$folder"
    protoc_works "$PROTOC"
}

# Makes the virtual environment $1 hold the packages that the file $2 lists.
need_venv() {
    cmp -s "$2" "$1/requirements.txt" && "$1/bin/python" -c '' && return
    python3 -m venv --clear "$1"
    "$1/bin/pip" install --quiet -r "$2"
    cp "$2" "$1/requirements.txt"
}

need_python() {
    need_venv "$venv" tests/python/requirements.txt
}

need_latest_lance() {
    need_venv "$latest_venv" tests/python/requirements-latest.txt
}

# SeaweedFS before 4.18 does not honour conditional puts, which commits rely on.
need_seaweedfs() {
    weed=${WEED:-$cache/seaweedfs-4.18/bin/weed}
    command -v "$weed" >/dev/null && return
    if ! command -v micromamba >/dev/null; then
        echo "The S3 tests need SeaweedFS 4.18: set WEED to its program, or install micromamba." >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$cache/seaweedfs-4.18" -c conda-forge seaweedfs=4.18
}
