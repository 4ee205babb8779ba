// The form that asks for a token.

import { ApiError, call } from "./api.js";
import { h } from "./dom.js";
import { Task } from "./loading.js";
import { keepToken, token } from "./session.js";
import { failure, field, input, prose } from "./widgets.js";

/** Gives the function that draws the form. @param {() => void} onSignedIn */
export function signInForm(onSignedIn) {
  /** @type {Task<"refused" | void>} */
  const attempt = new Task();

  /** @param {string} secret @param {AbortSignal} signal */
  async function tryToken(secret, signal) {
    // A header can carry nothing else.
    if (!/^[ -~]+$/.test(secret)) return "refused";
    const error = await call("Nodes/ListNodes", {}, { secret, signal }).then(() => undefined, ApiError.from);
    if (error?.reason === "UNAUTHENTICATED") return "refused";
    if (error?.reason === "AWAY") throw error;
    keepToken(secret);
    onSignedIn();
  }

  /** @param {{ target: HTMLFormElement }} event */
  function onsubmit({ target }) {
    const secret = target.querySelector("input")?.value.trim() ?? "";
    attempt.run((signal) => tryToken(secret, signal));
  }

  return () => {
    const refusal = attempt.value ? "The server does not know that token." : token() && "Your token no longer works.";
    return h("form.card.sign-in", { onsubmit },
      h("h1", {}, "Sign in"),
      h("p.muted", {}, prose("Give the secret of a token in this server's `--tokens` file. Only this tab keeps it.")),
      field("Token", input({ type: "password", required: true, autofocus: true })),
      attempt.error ? failure(attempt.error) : refusal && h("p.callout.bad", { role: "alert" }, refusal),
      h("button.button.primary", {}, "Sign in"));
  };
}
