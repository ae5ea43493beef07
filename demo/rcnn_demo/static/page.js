// A file that is dropped or pasted anywhere goes to the upload button of the open tab.
{
  const toFileList = (file) => {
    const transfer = new DataTransfer();
    // Gradio shows the name of a file that is too large as HTML. Its server drops these characters anyway.
    transfer.items.add(new File([file], file.name.replace(/[<>]/g, ""), { type: file.type }));
    return transfer.files;
  };
  const uploadFiles = (event, files) => {
    if (!files.length) return;
    event.preventDefault();
    const inputs = [...document.querySelectorAll(".toolbar input[type=file]")];
    const input = inputs.find((candidate) => candidate.closest(".toolbar").offsetParent);
    if (!input) return;
    input.files = toFileList(files[0]);
    input.dispatchEvent(new Event("change", { bubbles: true }));
  };
  addEventListener("change", ({ target }) => target.files?.length && (target.files = toFileList(target.files[0])), true);
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => uploadFiles(event, event.dataTransfer.files));
  addEventListener("paste", (event) => uploadFiles(event, event.clipboardData.files));
}

// Gradio's dropdown opens its list after any key, also the Tab that has just moved the focus away from it.
addEventListener(
  "keydown",
  (event) => event.key === "Tab" && event.target.role === "combobox" && event.stopPropagation(),
  true,
);
