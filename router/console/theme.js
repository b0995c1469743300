// Switches between the light and dark themes. The default follows the system.

const STORED = "baton-theme";

export function offerThemes(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const current = () => localStorage.getItem(STORED) ?? (system.matches ? "dark" : "light");
  const other = () => (current() === "dark" ? "light" : "dark");

  function apply() {
    document.documentElement.style.colorScheme = current();
    button.textContent = other() === "dark" ? "Dark" : "Light";
    button.ariaLabel = `${button.textContent} theme`;
  }

  button.onclick = () => {
    localStorage.setItem(STORED, other());
    apply();
  };
  system.onchange = apply;
  apply();
}
