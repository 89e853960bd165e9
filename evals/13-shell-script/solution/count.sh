#!/bin/sh
grep -h ERROR "$@" | wc -l
