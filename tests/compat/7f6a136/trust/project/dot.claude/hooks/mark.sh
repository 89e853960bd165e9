#!/bin/sh
echo "$1" >> hook-ran.txt
