import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.nodeBuiltin },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "max-len": ["error", 120],
      "max-lines-per-function": ["error", 50],
    },
  },
];
