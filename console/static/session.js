// The token, which lasts as long as the tab.

const ITEM = "weirgate-token";

export const token = () => sessionStorage.getItem(ITEM) ?? undefined;

/** @param {string} secret */
export const keepToken = (secret) => sessionStorage.setItem(ITEM, secret);

/** Loading the page anew also drops all that the token has read. */
export function signOut() {
  sessionStorage.removeItem(ITEM);
  location.reload();
}
