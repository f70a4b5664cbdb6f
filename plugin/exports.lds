{
global:
  PyInit__plugin;
local:
  *;
};
