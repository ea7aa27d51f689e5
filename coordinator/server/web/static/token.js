// The token lasts as long as the tab, and goes to this port alone, which a cookie would not.

const [prompt, why, input] = ["#prompt", "#why", "#token"].map((name) => document.querySelector(name));

export function authorization() {
  const token = sessionStorage.getItem("token");
  // Encoding leaves a real token as it is, and makes any other text fit for a header.
  return token === null ? {} : { Authorization: `Bearer ${encodeURIComponent(token)}` };
}

function reason(status, refusal) {
  if (status === 403) return `That token may not read this page. ${refusal.replace(/^GET needs/, "It needs")}`;
  return sessionStorage.getItem("token") === null ? "This coordinator needs a token." : refusal;
}

/** Says why, and waits until the reader has given another. */
export async function askForToken(status, refusal) {
  why.textContent = reason(status, refusal);
  sessionStorage.removeItem("token");
  prompt.hidden = false;
  input.focus();
  await new Promise((resolve) => {
    input.form.onsubmit = (event) => resolve(event.preventDefault());
  });
  sessionStorage.setItem("token", input.value.trim());
  input.value = "";
  prompt.hidden = true;
}
