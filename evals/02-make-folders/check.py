from checks import run

run("test -d src && test -d docs")
