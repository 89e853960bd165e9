from checks import expect, run

run("mkdir probe; cd probe; printf 'ERROR a\\nok\\nERROR ERROR\\n' > 'a b.log'")
run("cd probe; echo 'an ERROR' > c.log; echo fine > d.log")
expect(run("sh count.sh 'probe/a b.log'"), "2", "A name with a space")
expect(run("sh count.sh probe/*.log"), "3", "Three files")
expect(run("sh count.sh probe/d.log || true"), "0", "No errors")
