//! What is made from the commands' own help: completions, man pages, and the manual's page of commands.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::{Command, CommandFactory};

use crate::Exit;
use crate::cli::Cli;

fn public_commands() -> Command {
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let (about, examples) =
        (all.get_about().cloned().unwrap_or_default(), all.get_after_help().cloned().unwrap_or_default());
    let top = Command::new("weirgate").version(env!("CARGO_PKG_VERSION")).about(about).after_help(examples);
    top.args(all.get_arguments().cloned()).subcommands(shown).subcommand_required(true).disable_help_subcommand(true)
}

pub fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<Exit> {
    // It would panic if it could not write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "weirgate", &mut script);
    Ok(std::io::stdout().write_all(&script).map(|()| Exit::Done)?)
}

pub fn write_man_pages(folder: &Path) -> anyhow::Result<Exit> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(public_commands(), folder));
    written.with_context(|| format!("cannot write in {}", folder.display())).map(|()| Exit::Done)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags<'a>(all: impl Iterator<Item = &'a clap::Arg>) -> String {
        let row = |flag: &clap::Arg| {
            let short = flag.get_short().map_or(String::new(), |letter| format!("-{letter}, "));
            let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
            if flag.get_action().takes_values() {
                let choices =
                    Vec::from_iter(flag.get_possible_values().iter().map(|value| value.get_name().to_owned()));
                help += &if choices.is_empty() { String::new() } else { format!(" [one of: {}]", choices.join(", ")) };
                help.extend(flag.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())));
            }
            format!("| `{}` | {} |\n", format!("{short}{flag}").replace('|', "\\|"), help.trim().replace('|', "\\|"))
        };
        let is_told =
            |flag: &&clap::Arg| flag.get_help().is_some() && !["help", "version"].contains(&flag.get_id().as_str());
        let rows: String = all.filter(is_told).map(row).collect();
        if rows.is_empty() { rows } else { format!("\n| | |\n|---|---|\n{rows}") }
    }

    /// Flags under a heading are shared by several commands, and are listed once.
    fn describe(command: &Command, parent: &str, shared: &mut Vec<(String, String)>) -> String {
        let name = format!("{parent} {}", command.get_name());
        if command.has_subcommands() {
            return command.get_subcommands().map(|command| describe(command, &name, shared)).collect();
        }
        let own = || command.get_arguments().filter(|flag| !flag.is_global_set());
        let mut text = format!("\n### {name}");
        text.extend(command.get_positionals().map(|flag| format!(" `{flag}`")));
        text += &format!("\n\n{}.\n", command.get_about().expect("each command says what it does"));
        let (mut headings, is_shared) =
            (Vec::new(), |heading: &&str| heading.ends_with("settings") || ["Access", "Freshness"].contains(heading));
        for heading in own().filter_map(clap::Arg::get_help_heading).filter(is_shared) {
            if shared.iter().all(|(known, _)| known != heading) {
                shared.push((heading.into(), flags(own().filter(|flag| flag.get_help_heading() == Some(heading)))));
            }
            let link = format!("[{}](#{})", heading.to_lowercase(), heading.to_lowercase().replace(' ', "-"));
            headings.extend((!headings.contains(&link)).then_some(link));
        }
        text.extend(
            (!headings.is_empty()).then(|| format!("It also takes the flags under {}.\n", headings.join(", "))),
        );
        text + &flags(own().filter(|flag| flag.get_help_heading().filter(is_shared).is_none()))
    }

    #[test]
    fn the_page_of_commands_is_current() {
        let (mut top, mut shared) = (public_commands(), Vec::new());
        top.build();
        let commands: String =
            top.get_subcommands().map(|command| describe(command, "weirgate", &mut shared)).collect();
        let shared: String = shared.iter().map(|(heading, flags)| format!("\n### {heading}\n{flags}")).collect();
        let page = format!(
            "# Commands\n\nThis page is made from `--help`, which also has examples. The exit status is 0 when done, 1 for a failure, 2 for wrong\n\
             usage, 3 if a drain left held keys or new dead letters, and 4 if a table was too stale. Every command takes:\n\
             {}\n## Each command\n{commands}\n## Shared flags\n{shared}",
            flags(top.get_arguments())
        );
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/commands.md");
        if std::env::var_os("WEIRGATE_REWRITE").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == page, "run this test again with WEIRGATE_REWRITE=1");
    }
}
