//! Generates shell completions and man pages from the commands' definitions. Its test generates `docs/commands.md`.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::{Command, CommandFactory};

use crate::Exit;
use crate::cli::Cli;

/// Returns the definition of the command line without its hidden commands.
fn public_commands() -> Command {
    let full = Cli::command();
    let visible_commands = full.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    Command::new("weirgate")
        .version(env!("CARGO_PKG_VERSION"))
        .about(full.get_about().cloned().unwrap_or_default())
        .after_help(full.get_after_help().cloned().unwrap_or_default())
        .args(full.get_arguments().cloned())
        .subcommands(visible_commands)
        .subcommand_required(true)
        .disable_help_subcommand(true)
}

pub fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<Exit> {
    // The script goes to a buffer first, because `generate` panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "weirgate", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(Exit::Done)
}

pub fn write_man_pages(folder: &Path) -> anyhow::Result<Exit> {
    let cannot_write = || format!("cannot write in {}", folder.display());
    std::fs::create_dir_all(folder).with_context(cannot_write)?;
    clap_mangen::generate_to(public_commands(), folder).with_context(cannot_write)?;
    Ok(Exit::Done)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Flags that several commands share. The page lists them once, under their help heading.
    struct SharedSection {
        heading: String,
        table: String,
    }

    /// Returns the flag's help heading, if the page lists that heading's flags in a [`SharedSection`].
    fn shared_heading(flag: &clap::Arg) -> Option<&str> {
        flag.get_help_heading()
            .filter(|heading| heading.ends_with("settings") || ["Access", "Freshness"].contains(heading))
    }

    fn flag_row(flag: &clap::Arg) -> String {
        let short = flag.get_short().map_or(String::new(), |letter| format!("-{letter}, "));
        let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        if flag.get_action().takes_values() {
            let choices: Vec<_> = flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
            if !choices.is_empty() {
                help += &format!(" [one of: {}]", choices.join(", "));
            }
            for value in flag.get_default_values() {
                help += &format!(" [default: {}]", value.display());
            }
        }
        let usage = format!("{short}{flag}");
        format!("| `{}` | {} |\n", usage.replace('|', "\\|"), help.trim().replace('|', "\\|"))
    }

    /// Returns a Markdown table of those `flags` that have help text, or an empty string if none has.
    fn flag_table<'a>(flags: impl Iterator<Item = &'a clap::Arg>) -> String {
        let is_listed =
            |flag: &&clap::Arg| flag.get_help().is_some() && !["help", "version"].contains(&flag.get_id().as_str());
        let rows: String = flags.filter(is_listed).map(flag_row).collect();
        if rows.is_empty() { rows } else { format!("\n| | |\n|---|---|\n{rows}") }
    }

    /// Returns the page's section for `command`, or the sections of all its subcommands. Shared flags are only linked
    /// to, and are added to `shared` if they are not there yet.
    fn describe(command: &Command, parent: &str, shared: &mut Vec<SharedSection>) -> String {
        let name = format!("{parent} {}", command.get_name());
        if command.has_subcommands() {
            return command.get_subcommands().map(|command| describe(command, &name, shared)).collect();
        }
        let own_flags = || command.get_arguments().filter(|flag| !flag.is_global_set());
        let mut text = format!("\n### {name}");
        for flag in command.get_positionals() {
            text += &format!(" `{flag}`");
        }
        text += &format!("\n\n{}.\n", command.get_about().expect("each command says what it does"));
        let mut links = Vec::new();
        for heading in own_flags().filter_map(shared_heading) {
            if shared.iter().all(|section| section.heading != heading) {
                let table = flag_table(own_flags().filter(|flag| flag.get_help_heading() == Some(heading)));
                shared.push(SharedSection { heading: heading.into(), table });
            }
            let link = format!("[{}](#{})", heading.to_lowercase(), heading.to_lowercase().replace(' ', "-"));
            if !links.contains(&link) {
                links.push(link);
            }
        }
        if !links.is_empty() {
            text += &format!("It also takes the flags under {}.\n", links.join(", "));
        }
        text + &flag_table(own_flags().filter(|flag| shared_heading(flag).is_none()))
    }

    #[test]
    fn the_page_of_commands_is_current() {
        let mut top = public_commands();
        top.build();
        let mut shared = Vec::new();
        let commands: String =
            top.get_subcommands().map(|command| describe(command, "weirgate", &mut shared)).collect();
        let shared: String =
            shared.iter().map(|SharedSection { heading, table }| format!("\n### {heading}\n{table}")).collect();
        let page = format!(
            "# Commands\n\nThis page is made from `--help`, which also has examples. The exit status is 0 when done, 1 for a failure, 2 for wrong\n\
             usage, 3 if a drain left held keys or new dead letters, and 4 if a table was too stale. Every command takes:\n\
             {}\n## Each command\n{commands}\n## Shared flags\n{shared}",
            flag_table(top.get_arguments())
        );
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/commands.md");
        if std::env::var_os("WEIRGATE_REWRITE").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == page, "run this test again with WEIRGATE_REWRITE=1");
    }
}
