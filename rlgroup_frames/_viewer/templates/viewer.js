// Conveniences only. Every page works without them.

// The cookie has the token now. Remove it from the address, so that a copied link does not leak it.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

for (const form of document.forms) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) {
      if (value === "" || (name === "sort" && value === "earliest")) formData.delete(name);
    }
  });
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
    button.textContent = "Copied";
  });
}

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

// A match in a long message may be out of view, so scroll to it.
for (const box of document.querySelectorAll("pre")) {
  const match = box.querySelector("mark.found");
  if (match) box.scrollTop = match.getBoundingClientRect().top - box.getBoundingClientRect().top - 40;
}
