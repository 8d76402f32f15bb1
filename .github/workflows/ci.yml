name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    # Debian 12 brings the other Python, and a Chromium that is no snap.
    container: python:3.12-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -qq -y python3.11-venv
      - run: git config --global --add safe.directory "$PWD"
      # The reference data is not in the repository, so the tests that read it skip.
      - run: RWKV_JAX_REQUIRE_DATA='' .ci/run
