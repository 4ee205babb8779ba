package weirgate_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestTheReadmeProgramPrintsWhatItSays(t *testing.T) {
	server := startServer(t)
	readme, err := os.ReadFile("README.md")
	check(t, err)
	block := func(language string) string {
		_, rest, _ := strings.Cut(string(readme), "```"+language+"\n")
		text, _, _ := strings.Cut(rest, "```")
		return text
	}
	checkout, err := filepath.Abs("../..")
	check(t, err)
	folder, bin := t.TempDir(), t.TempDir()
	check(t, os.WriteFile(filepath.Join(folder, "main.go"), []byte(block("go")), 0o644))
	check(t, os.Symlink(server.binary, filepath.Join(bin, "weirgate")))

	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	var printed, logged strings.Builder
	shell := exec.CommandContext(ctx, "sh", "-ec", block("sh"))
	shell.Dir, shell.Stdout, shell.Stderr, shell.WaitDelay = folder, &printed, &logged, time.Second
	shell.Env = append(os.Environ(), "CHECKOUT="+checkout, "WEIRGATE_SERVER=http://"+server.address, "PATH="+bin+":"+os.Getenv("PATH"))
	if err := shell.Run(); err != nil || block("text") == "" || !strings.HasSuffix(printed.String(), block("text")) {
		t.Fatalf("%v\n%s%s", err, &printed, &logged)
	}
}
