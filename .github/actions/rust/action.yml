name: rust
description: Installs the oldest Rust that is supported, and cargo-nextest.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        rustup default "$version"
    # scripts/setup would compile it, which takes minutes.
    - uses: taiki-e/install-action@v2
      with:
        tool: cargo-nextest
